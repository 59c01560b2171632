"""Resolutions and certificates, as people read them."""

import shlex
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from envbuild.cli.output import printing
from envbuild.compatibility.resolver import Resolution
from envbuild.compatibility.suggested_command import make_command
from envbuild.model.target import Target

if TYPE_CHECKING:
    from envbuild.cli.options.build_inputs import Wish
    from envbuild.model.certificate import Certificate

_LAST_LINES = 30
_MAX_NAME = 40
_COLOURS = {"passed": "green", "failed": "red", "warning": "yellow", "skipped": "dim"}
_LEVELS = {
    None: "none: the image does not hold what its lock names",
    "built": "built: the image holds what its lock names",
    "audited": "audited: its CUDA libraries load, and it has kernels for the GPUs that it serves",
    "cpu": "cpu: audited, and the workloads gave right answers on the CPU",
    "gpu": "gpu: audited, and the workloads gave right answers on the {gpu}",
}


def show_resolution(
    resolution: Resolution, wish: "Wish", as_json: bool, first: Sequence[str] = ()
) -> int:
    """Print a stack or a refusal, and return the exit code. ``first`` precedes the alternatives."""
    if as_json:
        printing.print_json(resolution)
    elif resolution.stack:
        printing.field("Stack", str(resolution.stack))
        printing.field("Target", _target(resolution.target))
        if resolution.serves:
            printing.field("Serves", str(resolution.serves))
        for text in resolution.warnings:
            printing.field("Warning", text)
    else:
        show_problems(resolution)
        for line in first:
            print(line)
        print("These work:" if resolution.alternatives else "No known stack fits this target.")
        suggest = partial(
            make_command,
            request=wish.request,
            target=resolution.target,
            vendor=wish.sources().vendor_allowed,
            sources=wish.source_flags(),
            project=wish.project.request if wish.has_project_file else None,
        )
        for stack in resolution.alternatives:
            print(f"  {suggest(stack)}")
        if helped := resolution.with_cuda_compat:
            print("A data-centre GPU can keep its driver, with NVIDIA's forward compatibility:")
            print(f"  {suggest(helped, compat=True)}")
    return 0 if resolution.compatible else 1


def show_problems(resolution: Resolution) -> None:
    for problem in resolution.problems:
        print(printing.wrapped(f"{problem.message} [{problem.cause}]", 0))


def show_certificate(
    certificate: "Certificate", as_json: bool, engine: str | None, lock: Path | None = None
) -> int:
    """Print a certificate, and return the exit code."""
    status = 0 if certificate.status == "passed" else 1
    if as_json:
        printing.print_json(certificate)
        return status
    print()
    printing.field("Stack", str(certificate.stack))
    is_local = certificate.host.engine == "none"
    if not is_local:
        printing.command("Image", certificate.image.ref)
    if certificate.python:
        printing.command("Python", certificate.python)
    if lock:
        printing.command("Lock", str(lock))
    printing.field("Target", _target(certificate.target))
    if certificate.serves:
        printing.field("Serves", str(certificate.serves))
    print()
    names = [printing.one_line(check.name, _MAX_NAME) for check in certificate.checks]
    width = max(map(len, names)) + 2
    for name, check in zip(names, certificate.checks, strict=True):
        mark = printing.paint(check.status.ljust(9), _COLOURS[check.status])
        detail = f"{check.detail} [{check.cause}]" if check.cause else check.detail
        print(f"  {mark}{name.ljust(width)}{printing.wrapped(detail, width + 11)}")
    for check in certificate.checks:
        if check.command and check.status == "failed" and check.output:
            print(f"\nThe end of the output of {printing.plain(check.name)}:")
            for line in check.output.splitlines()[-_LAST_LINES:]:
                print(f"  {printing.plain(line)}")
    print()
    steps = dict.fromkeys(step for check in certificate.checks for step in check.advice or ())
    for index, step in enumerate(steps):
        printing.field("" if index else "Fix", step)
    for text in certificate.warnings:
        printing.field("Warning", text)
    levels = _LEVELS | ({None: "none: the audit did not pass"} if certificate.python else {})
    printing.field("Level", levels[certificate.level].format(gpu=certificate.host.gpu))
    for index, text in enumerate(certificate.not_tested):
        printing.field("" if index else "Not tested", text)
    failures = [check.name for check in certificate.checks if check.status == "failed"]
    printing.field("Result", f"failed: {', '.join(failures)}" if failures else "passed")
    if certificate.reused and certificate.observed:
        when = f"{certificate.observed:%Y-%m-%d %H:%M} UTC"
        printing.field("Reused", f"from {when}; `envbuild verify --no-cache` checks afresh")
    for pushed in certificate.pushed or ():
        printing.command("Pushed", f"{pushed.ref}@{pushed.digest}")
    if is_local:
        return status
    choice = f" --engine {engine}" if engine else ""
    ref = shlex.quote(certificate.image.ref)
    printing.command("Look inside" if failures else "Next", f"envbuild run{choice} {ref}")
    return status


def _target(target: Target) -> str:
    if not target.machines:
        return "none given, and no GPU here"
    machines = "; ".join(map(str, target.machines))
    return f"{machines} (this machine)" if target.origin == "detected" else machines

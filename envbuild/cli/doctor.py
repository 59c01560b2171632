"""``envbuild doctor``."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from envbuild.cli import options, output

if TYPE_CHECKING:
    from envbuild.doctor.report import Offer, Report

Paste = Annotated[
    str | None,
    Option(
        "--from",
        metavar="FILE",
        help="Another machine: pasted output of nvidia-smi or the like. - is standard input.",
    ),
]


def doctor(
    paste: Paste = None,
    engine: options.Engine = None,
    mirrors_only: options.MirrorsOnly = False,
    as_json: options.Json = False,
) -> int:
    """Say what is wrong with this machine or a pasted one, and what it can run."""
    from pathlib import Path

    from envbuild.cli.gather import without_project_flag
    from envbuild.compat.command import make_command
    from envbuild.compat.request import Request
    from envbuild.compat.stack import Stack
    from envbuild.compat.target import Target
    from envbuild.doctor.report import examine_machine, examine_paste
    from envbuild.engine.find import engine_choice
    from envbuild.sources.settings import Sources

    vendor = Sources.discover(mirrors_only=mirrors_only).vendor_allowed
    flags = f" --engine {engine_choice(engine)}" if engine else ""
    flags += " --mirrors-only" if mirrors_only else ""
    flags += without_project_flag()

    def suggest(stack: Stack, request: Request, target: Target) -> str:
        return make_command(stack, request, target, vendor) + flags

    if paste is None:
        report = examine_machine(engine, suggest, vendor=vendor)
    else:
        report = examine_paste(Path(paste), suggest, vendor=vendor)
    if as_json:
        output.print_json(report)
    else:
        _show_machine(report, is_pasted=paste is not None)
        _show_problems(report)
        _show_frameworks(report)
    return int(paste is None and report.has_errors)


def _show_machine(report: "Report", is_pasted: bool) -> None:
    from collections import Counter

    from envbuild.progress import human_size

    missing = "not stated" if is_pasted else "none found"
    cuda = f", for CUDA up to {report.driver_cuda}" if report.driver_cuda else ""
    output.field("Driver", (report.driver or missing) + cuda)
    gpus = [
        f"{f'{count} x ' if count > 1 else ''}{card.name} "
        f"(compute capability {card.compute_capability or 'unknown'})"
        for card, count in Counter(report.gpus).items()
    ]
    for index, text in enumerate(gpus or [missing]):
        output.field("" if index else "GPUs", text)
    if report.pass_through:
        output.field("Engine", report.engine or missing)
        output.field("GPU access", f"{report.pass_through.status}: {report.pass_through.detail}")
    for index, disk in enumerate(report.disks):
        output.field("" if index else "Disk", f"{human_size(disk.free)} free in {disk.path}")


def _show_problems(report: "Report") -> None:
    if not report.problems:
        output.field("Problems", "none found")
    for problem in report.problems:
        print()
        label = "Problem" if problem.severity == "error" else "Warning"
        output.field(label, f"{problem.message} [{problem.cause}]")
        output.field("Fix", problem.fix)


def _show_frameworks(report: "Report") -> None:
    if report.target is None:
        return
    machines = report.target.machines
    if not machines:
        heading = "With no GPU to fit, the newest releases are"
    elif report.driver:
        heading = "The newest releases that it can run"
    else:
        oldest = min(machine.effective_driver for machine in machines)
        heading = f"The newest releases that it can run, assuming driver {oldest}"
    print(f"\n{heading}:")
    for offer in report.frameworks:
        _show_offer(offer)


def _show_offer(offer: "Offer") -> None:
    output.field(offer.framework, str(offer.stack or f"none. {offer.reason} [{offer.cause}]"))
    if offer.command:
        output.command("", offer.command)
    for text in offer.warnings:
        output.field("", f"Warning: {text}")
    if offer.with_newer_driver:
        output.field("", f"Another driver would allow {offer.framework} {offer.with_newer_driver}.")

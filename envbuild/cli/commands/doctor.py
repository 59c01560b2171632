"""``envbuild doctor``."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from envbuild.cli.options import shared
from envbuild.cli.output import printing

if TYPE_CHECKING:
    from envbuild.diagnosis.doctor.machine_report import Offer, Report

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
    engine: shared.Engine = None,
    mirrors_only: shared.MirrorsOnly = False,
    as_json: shared.Json = False,
) -> int:
    """Say what is wrong with this machine or a pasted one, and what it can run."""
    from pathlib import Path

    from envbuild.cli.options.build_inputs import without_project_flag
    from envbuild.compatibility.suggested_command import make_command
    from envbuild.diagnosis.doctor.machine_report import examine_machine, examine_paste
    from envbuild.engines.discovery import engine_choice
    from envbuild.indexes.settings import Sources
    from envbuild.model.request import Request
    from envbuild.model.stack import Stack
    from envbuild.model.target import Target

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
        printing.print_json(report)
    else:
        _show_machine(report, is_pasted=paste is not None)
        _show_problems(report)
        _show_frameworks(report)
    return int(paste is None and report.has_errors)


def _show_machine(report: "Report", is_pasted: bool) -> None:
    from collections import Counter

    from envbuild.util.progress import human_size

    missing = "not stated" if is_pasted else "none found"
    cuda = f", for CUDA up to {report.driver_cuda}" if report.driver_cuda else ""
    printing.field("Driver", (report.driver or missing) + cuda)
    gpus = [
        f"{f'{count} x ' if count > 1 else ''}{card.name} "
        f"(compute capability {card.compute_capability or 'unknown'})"
        for card, count in Counter(report.gpus).items()
    ]
    for index, text in enumerate(gpus or [missing]):
        printing.field("" if index else "GPUs", text)
    if report.pass_through:
        printing.field("Engine", report.engine or missing)
        printing.field("GPU access", f"{report.pass_through.status}: {report.pass_through.detail}")
    for index, disk in enumerate(report.disks):
        printing.field("" if index else "Disk", f"{human_size(disk.free)} free in {disk.path}")


def _show_problems(report: "Report") -> None:
    if not report.problems:
        printing.field("Problems", "none found")
    for problem in report.problems:
        print()
        label = "Problem" if problem.severity == "error" else "Warning"
        printing.field(label, f"{problem.message} [{problem.cause}]")
        printing.field("Fix", problem.fix)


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
    printing.field(offer.framework, str(offer.stack or f"none. {offer.reason} [{offer.cause}]"))
    if offer.command:
        printing.command("", offer.command)
    for text in offer.warnings:
        printing.field("", f"Warning: {text}")
    if offer.with_newer_driver:
        printing.field(
            "", f"Another driver would allow {offer.framework} {offer.with_newer_driver}."
        )

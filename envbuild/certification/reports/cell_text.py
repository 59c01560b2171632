"""What every format says of a cell. Nothing here is escaped yet."""

from envbuild.certification.cell import Cell
from envbuild.certification.reports.baseline import Change
from envbuild.certification.reports.outcome import LEVELS, level_of
from envbuild.certification.reports.safe_text import counted
from envbuild.model.certificate import Certificate, Check, Level, Status
from envbuild.model.target import Machine

_EVIDENCE = {
    "ran": "the workloads passed on a GPU like the target",
    "audited": "audited for the target, and not shown to run on it",
    "none": "none for the target",
}


def row_label(cell: Cell) -> str:
    return cell.row or "The project"


def target_label(target: Machine | None) -> str:
    if target is None:
        return "No target"
    compat = f", forward compatibility {target.cuda_compat}" if target.cuda_compat else ""
    return f"{target}{compat}"


def title(cell: Cell) -> str:
    return row_label(cell) + (f" on {target_label(cell.target)}" if cell.target else "")


def reason(cell: Cell) -> str:
    if cell.status == "planned":
        return "It was planned, and no result came back."
    return cell.reason or ""


def checks(cell: Cell, status: Status | None = None) -> list[Check]:
    every = cell.certificate.checks if cell.certificate else ()
    return [check for check in every if status in (None, check.status)]


def cause(cell: Cell) -> str:
    causes = (cell.cause, *(check.cause for check in checks(cell, "failed")))
    return next((str(found) for found in causes if found), "")


def remarks(cell: Cell) -> list[str]:
    """The few words that go beside its outcome in a grid."""
    if cell.status != "passed" or not cell.certificate:
        required = cell.status == "incompatible" and cell.required
        return [words for words in ("required" * required, cause(cell)) if words]
    found = _where_it_ran(cell, cell.certificate) if level_of(cell) is Level.GPU else []
    if warnings := len(checks(cell, "warning")) + len(cell.certificate.warnings):
        found.append(counted(warnings, "warning"))
    if skipped := checks(cell, "skipped"):
        found.append(f"{len(skipped)} skipped")
    return found


def _where_it_ran(cell: Cell, certificate: Certificate) -> list[str]:
    gpu = certificate.host.gpu
    found = [f"on {gpu.gpu or gpu.gpu_label}"] if gpu else []
    return found + ["not the target"] * (_evidence(cell, certificate) in ("audited", "none"))


def _evidence(cell: Cell, certificate: Certificate) -> str:
    """For its own target: an image may have been certified for several at once."""
    every = certificate.targets or ()
    own = [target for target in every if target.machine == cell.target] or every
    found = {target.evidence for target in own}
    return next((weakest for weakest in reversed(_EVIDENCE) if weakest in found), "")


def facts(cell: Cell, change: Change | None) -> list[tuple[str, str]]:
    """Labelled lines, of which none differs between two runs that observed the same."""
    found = [
        ("Baseline", str(change or "")),
        ("Cause", cause(cell)),
        ("Stack", str(cell.stack or "")),
        ("Target", target_label(cell.target) + " (required)" * cell.required),
    ]
    if certificate := cell.certificate:
        found.append(("Level", _level(certificate)))
        found.append(("Evidence", _EVIDENCE.get(_evidence(cell, certificate), "")))
        found.append(("Image", certificate.image.ref))
    return [(label, text) for label, text in found if text]


def _level(certificate: Certificate) -> str:
    level, gpu = certificate.level, certificate.host.gpu
    text = f"{level}: {LEVELS[level].meaning}" if level else "none"
    text += f", the {gpu}" if level is Level.GPU and gpu else ""
    return text if level is certificate.required else f"{text} ({certificate.required} required)"


def caveats(cell: Cell) -> list[tuple[str, str]]:
    """The certificate's own warnings, and what it did not test."""
    if not cell.certificate:
        return []
    warnings = [("Warning", text) for text in cell.certificate.warnings]
    return warnings + [("Not tested", text) for text in cell.certificate.not_tested]


def commands(cell: Cell) -> list[tuple[str, str]]:
    found = (
        ("Run this cell again, from where certify ran", cell.command),
        ("Rebuild its exact image, from within its results folder", cell.rebuild),
    )
    return [(label, command) for label, command in found if command]


def circumstances(cell: Cell) -> list[tuple[str, str]]:
    """Where and how it was answered."""
    host = cell.certificate.host if cell.certificate else None
    found = (
        cell.worker,
        host and host.engine + " under emulation" * host.emulated,
        cell.seconds is not None and f"{cell.seconds:,.1f} seconds",
        cell.resumed and "kept from an earlier run",
    )
    text = ", ".join(words for words in found if words)
    return [("Run", text)] if text else []

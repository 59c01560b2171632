"""Cells and folders of results, as certify would leave them."""

import re
from pathlib import Path

import msgspec
from msgspec.structs import replace

from envbuild.certification.cell import Cell
from envbuild.certification.results import ResultsFolder
from envbuild.matrix.causes import Cause
from envbuild.model.certificate import Certificate, Check, Level, MachineEvidence
from envbuild.model.target import Machine

T4 = Machine("Tesla T4", "7.5", "580")
A100 = Machine("A100", "8.0", "535")
CERTIFICATE = msgspec.json.decode(
    (Path(__file__).parents[1] / "samples/certificate-1.json").read_bytes(), type=Certificate
)
LEVELS = ("gpu", "cpu", "audited", "built")
OUTCOMES = (*LEVELS, "failed", "error", "incompatible", "planned")
FAILED_CHECK = Check(
    "unit tests",
    "failed",
    Cause.NUMPY_ABI,
    "exit code 1",
    output="ImportError: numpy.core.multiarray failed to import\n1 failed in 0.31s",
    command="pytest -q tests/gpu",
)


def cell(outcome="cpu", row="torch 2.8", target=T4, **changes):
    """Return a cell. ``outcome`` is the level at which it passed, or any other status."""
    name = re.sub(r"[^a-z0-9.]+", "-", f"{row} {target.gpu if target else 'here'}".lower())
    command = f"envbuild certify --cell {name}"
    planned = Cell(name, "planned", CERTIFICATE.stack, None, None, row, target, False, "q", command)
    return replace(planned, **_result_fields(outcome, target) | changes)


def _result_fields(outcome, target):
    ran = {"rebuild": "envbuild make --lock locks/0123.lock", "seconds": 1.5, "log": "Building"}
    if outcome in LEVELS:
        return ran | {"status": "passed", "certificate": certificate(outcome, target)}
    if outcome == "failed":
        checks = (*CERTIFICATE.checks, FAILED_CHECK)
        found = certificate("cpu", target, status="failed", checks=checks)
        why = {"reason": "unit tests: exit code 1", "cause": Cause.NUMPY_ABI}
        return ran | why | {"status": "failed", "certificate": found}
    if outcome == "error":
        return {"status": "error", "reason": "The build failed.", "log": "No space left on device"}
    if outcome == "incompatible":
        why = {"reason": "It has no kernels for this GPU.", "cause": Cause.ARCH_UNSUPPORTED}
        return why | {"status": "incompatible", "stack": None}
    return {}


def certificate(level="cpu", target=T4, gpu=None, **changes):
    """Return a certificate. At the level ``gpu`` it ran on ``gpu``, or else on the target."""
    gpu = (gpu or target) if level == "gpu" else None
    evidence = "ran" if gpu == target else "none" if level == "built" else "audited"
    fields = {
        "level": Level(level),
        "required": Level(level),
        "host": replace(CERTIFICATE.host, gpu=gpu),
        "targets": (MachineEvidence(target, evidence),) if target else None,
        "not_tested": CERTIFICATE.not_tested[bool(gpu) :],
    }
    return replace(CERTIFICATE, **fields | changes)


def one_of_each():
    """Return a cell for each outcome: four rows by two targets, in the order of ``OUTCOMES``."""
    return [
        cell(outcome, f"torch 2.{9 - index // 2}", (T4, A100)[index % 2])
        for index, outcome in enumerate(OUTCOMES)
    ]


def cell_with_text(text):
    """Return a failed cell with ``text`` in every field that a user or a log can fill."""
    machine = Machine(text, "7.5", text)
    check = Check(text, "failed", None, text, output=text, command=text)
    found = certificate(
        "gpu", machine, status="failed", checks=(check,), warnings=(text,), not_tested=(text,)
    ).renamed(text)
    words = dict.fromkeys(("row", "reason", "log", "command", "rebuild", "worker"), text)
    return replace(cell("failed"), id="odd", target=machine, certificate=found, **words)


def write_results(folder, cells, finished=None):
    """Write a results folder with the whole plan, and the results of ``finished`` or of all."""
    results = ResultsFolder(Path(folder))
    results.write_plan([_as_planned(one) for one in cells])
    for one in cells if finished is None else finished:
        if one.status != "planned":
            results.write_cell(one)
    return results.folder


def _as_planned(one):
    kept = (one.row, one.target, one.required, one.question, one.command)
    return Cell(one.id, "planned", one.stack, None, None, *kept)

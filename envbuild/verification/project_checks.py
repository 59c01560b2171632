"""The project's own ``[[checks]]``, run in an image after the workloads."""

import os
import posixpath
import re
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from envbuild.diagnosis.logs.diagnose_log import find_definite_cause
from envbuild.engines.container_job import WORK
from envbuild.engines.engine import Engine, Image, Job, StartError
from envbuild.engines.gpu.pass_through import PassThrough
from envbuild.matrix.causes import Cause
from envbuild.matrix.tables import GLOBAL, Matrix
from envbuild.model.certificate import Certificate, Check, failed, passed, skipped
from envbuild.nvidia.host.gpu_selection import Selection
from envbuild.projects.files.file_selection import pack
from envbuild.projects.project_file import OwnCheck
from envbuild.util.process import last_line
from envbuild.util.progress import SILENT, Progress
from envbuild.verification.gpu_choice import refused
from envbuild.verification.observations import advised
from envbuild.verification.runtime import ImageRuntime

# As CI systems run a script: any line that fails, or any part of a pipe, fails it. It is not the
# container's first process, which signals cannot end.
_SHELL = (
    'exec 2>&1; if command -v bash >/dev/null; then bash -eo pipefail -c "$0"; '
    'else sh -ec "$0"; fi; exit $?'
)
_KILLED = 137
_KEPT_OF_A_PASS = 2000
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def run_project_checks(
    checks: Sequence[OwnCheck],
    folder: Path,
    image: Image,
    engine: Engine,
    certificate: Certificate,
    selection: Selection,
    progress: Progress = SILENT,
    include: Sequence[str] = (),
    *,
    matrix: Matrix = GLOBAL,
) -> list[Check]:
    """Run each in a container of its own, with the GPUs that the certificate's workloads had."""
    if not checks:
        return []
    gpus, refusal = _gpus(ImageRuntime(engine, image), certificate, selection)
    shared = Job(
        image.id,
        (),
        0,
        user=engine.own_user,
        gpus=gpus,
        variables=_variables(image, certificate),
        folder=pack(folder, WORK.lstrip("/"), include) if engine.is_remote else folder.resolve(),
        shared_memory=engine.shared_memory,
    )
    results = []
    for check in checks:
        if check.needs_gpu and refusal and (problem := refused(refusal).problem):
            result = failed(check.name, problem.cause, problem.message)
        elif check.needs_gpu and not gpus:
            result = skipped(check.name, "it needs a GPU, and there was none to run it on")
        else:
            progress.step(f"Checking: {check.name}")
            result = _run(check, shared, engine)
        results.append(advised(structs.replace(result, command=check.run), certificate.stack))
    return results


def add_project_checks(certificate: Certificate, results: Sequence[Check]) -> Certificate:
    """They can fail a certificate. Its level is about the stack, and stays."""
    unrun = [
        f"The project's check '{c.name}': {c.detail}." for c in results if c.status == "skipped"
    ]
    return structs.replace(
        certificate,
        status="failed" if any(c.status == "failed" for c in results) else certificate.status,
        checks=(*certificate.checks, *results),
        not_tested=(*certificate.not_tested, *unrun),
    )


def _gpus(place: ImageRuntime, certificate: Certificate, selection: Selection) -> PassThrough:
    """With a refusal only where there is a GPU, and it is the engine that withholds it."""
    # With no framework no workload has tried the GPU, and the user's own code may still want it.
    if selection.is_none or (certificate.stack.frameworks and not certificate.host.gpu):
        return PassThrough(None)
    machines = place.list_gpus(selection)
    return (place.request_gpus(selection, machines) if machines else None) or PassThrough(None)


def _variables(image: Image, certificate: Certificate) -> dict[str, str]:
    variables = {"PYTHONDONTWRITEBYTECODE": "1", "PYTHONUNBUFFERED": "1"}
    if certificate.python:
        # Another's image may activate its environment in an entry point, and has no home for us.
        path = image.variables.get("PATH", "/usr/local/bin:/usr/bin:/bin")
        variables["PATH"] = f"{posixpath.dirname(certificate.python)}{os.pathsep}{path}"
        variables |= {"HOME": "/tmp", "USER": image.variables.get("USER", "user")}
    return variables


def _run(check: OwnCheck, shared: Job, engine: Engine) -> Check:
    network = ("bridge" if engine.has_bridge else "host") if check.network else "none"
    command = ["sh", "-c", _SHELL, check.run]
    started = time.monotonic()
    try:
        status, output = engine.run_for_tail(
            replace(shared, command=command, time_limit=check.time_limit, network=network)
        )
    except StartError as error:
        return failed(check.name, Cause.UNKNOWN, error.message)
    output = _COLOUR.sub("", output).rstrip()
    said = f": {last_line(output)[:200]}" if output else ""
    if status == 0:
        where = "with a GPU" if shared.gpus else "with no GPU"
        result, output = passed(check.name, f"exit code 0, {where}"), output[-_KEPT_OF_A_PASS:]
    elif status is None:
        result = failed(check.name, Cause.UNKNOWN, f"no end after {check.time_limit:g} s")
    else:
        how = f"exit code {status}" + ", as when killed for lack of memory" * (status == _KILLED)
        cause = find_definite_cause(output, on_cpu=not shared.gpus)
        result = failed(check.name, cause or Cause.UNKNOWN, how + said)
    seconds = round(time.monotonic() - started, 2)
    return structs.replace(result, seconds=seconds, output=output or None)


run_checks = run_project_checks  # ALIAS
with_checks = add_project_checks  # ALIAS

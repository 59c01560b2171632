"""Find the Python interpreters in an image that envbuild did not build."""

import json
from collections.abc import Iterable
from dataclasses import replace

from msgspec import Struct

from envbuild.util.errors import BadInputError
from envbuild.util.process import last_line
from envbuild.verification.observations import parse_result_line
from envbuild.verification.runtime import WORKLOADS_FOLDER, ImageRuntime, Runtime, SifRuntime

_PROBE_ARGUMENTS = (f"--plan={json.dumps({'python': True, 'frameworks': {}})}", "--device=cpu")
# Many images activate their environment in an entry point or in .bashrc, so PATH is not enough.
_SEARCH_SCRIPT = """
for name in python python3 python2 "$VIRTUAL_ENV/bin/python" "$CONDA_PREFIX/bin/python" \\
    .venv/bin/python /.venv/bin/python /*/bin/python /*/.venv/bin/python /*/*/bin/python \\
    /*/*/.venv/bin/python /*/.pixi/envs/*/bin/python /*/envs/*/bin/python /*/*/envs/*/bin/python \\
    /home/*/*/bin/python /home/*/*/envs/*/bin/python /root/.*/envs/*/bin/python \\
    /home/*/.conda/envs/*/bin/python /root/.pyenv/versions/*/bin/python \\
    /usr/local/bin/python3 /usr/local/bin/python3.[0-9] /usr/local/bin/python3.[0-9][0-9] \\
    /usr/bin/python3.[0-9] /usr/bin/python3.[0-9][0-9] /usr/bin/python2.7
do
    case $name in /proc/*) continue ;; esac
    command -v "$name" >/dev/null && "$name" "$@"
done
"""


class ProbedPython(Struct, frozen=True):
    """A Python interpreter, and the frameworks that are installed for it."""

    executable: str
    prefix: str
    """``sys.prefix`` followed by the Python version, as in ``/usr 3.11``.

    The version is included because several Pythons may be installed under one prefix.
    """
    frameworks: tuple[str, ...]
    packages: tuple[str, ...] = ()
    """The installed GPU packages that have a workload."""


def probe_python(runtime: Runtime) -> ProbedPython:
    """Run the interpreter ``runtime.python``, and return its path and its installed frameworks.

    Raise BadInputError if that interpreter cannot run the probes.
    """
    lines: list[str] = []
    outcome = runtime.run_workloads(_PROBE_ARGUMENTS, None, lines.append)
    pythons = _parse_pythons(lines)
    if not pythons:
        raise BadInputError(
            f"There is no Python at {runtime.python} that can run the checks: "
            f"{last_line(outcome.stderr)}.",
            "They need Python 2.7 or later. Name another with --python-path.",
        )
    return pythons[0]


def search_for_pythons(runtime: ImageRuntime | SifRuntime) -> list[ProbedPython]:
    """Search the usual folders of an image, and return each Python that is found.

    Pythons that have a framework installed come first, and then those with a GPU package. Apart
    from that, they are in the order in which they were found, starting with those on PATH. Raise
    BadInputError if there is no Python.
    """
    lines: list[str] = []
    command = ["sh", "-c", _SEARCH_SCRIPT, "sh", WORKLOADS_FOLDER, *_PROBE_ARGUMENTS]
    runtime.run_command(command, None, lines.append)
    pythons = _parse_pythons(lines)
    # An image may have no shell.
    for name in ("python3", "python"):
        if not pythons:
            replace(runtime, python=name).run_workloads(_PROBE_ARGUMENTS, None, lines.append)
            pythons = _parse_pythons(lines)
    if not pythons:
        raise BadInputError(
            f"No Python was found in {runtime.ref}.", "Name its path there with --python-path."
        )
    first_by_prefix: dict[str, ProbedPython] = {}
    for python in pythons:
        first_by_prefix.setdefault(python.prefix, python)
    return sorted(
        first_by_prefix.values(), key=lambda python: (not python.frameworks, not python.packages)
    )


def _parse_pythons(lines: Iterable[str]) -> list[ProbedPython]:
    pythons = []
    for line in lines:
        result = parse_result_line(line)
        if result and result.status == "passed":
            pythons.append(result.parse_facts(ProbedPython))
    return pythons

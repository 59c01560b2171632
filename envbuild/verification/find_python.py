"""Finding the Python in an image that envbuild did not make."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from msgspec import Struct

from envbuild.engines.engine import Outcome
from envbuild.util.errors import BadInputError
from envbuild.util.process import last_line
from envbuild.verification.observations import result_in
from envbuild.verification.runtime import FOLDER, ImageRuntime, OnLine, Runtime, SifRuntime

_ARGUMENTS = (f"--plan={json.dumps({'python': True, 'frameworks': {}})}", "--device=cpu")
# Many images activate their environment in an entry point or in .bashrc, so PATH is not enough.
_SEARCH = """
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


class Python(Struct, frozen=True):
    executable: str
    prefix: str
    """With the version, since one prefix can hold several."""
    frameworks: tuple[str, ...]


def ask(place: Runtime) -> Python:
    """What the place's own Python says of itself."""
    found, outcome = _answers(partial(place.run, _ARGUMENTS, None))
    if not found:
        raise BadInputError(
            f"{place.python} is no Python that the checks run on: {last_line(outcome.stderr)}.",
            "They need Python 2.7 or later. Name another with --python-path.",
        )
    return found[0]


def search(place: ImageRuntime | SifRuntime) -> list[Python]:
    """Every Python in the usual places: first those with a framework, and the default one first."""
    command = ["sh", "-c", _SEARCH, "sh", FOLDER, *_ARGUMENTS]
    found, _ = _answers(partial(place.start, command, None))
    # An image may have no shell.
    for name in ("python3", "python"):
        found = found or _answers(partial(replace(place, python=name).run, _ARGUMENTS, None))[0]
    if not found:
        raise BadInputError(
            f"No Python was found in {place.ref}.", "Name its path there with --python-path."
        )
    first = {python.prefix: python for python in reversed(found)}
    distinct = [python for python in dict.fromkeys(found) if first[python.prefix] == python]
    return sorted(distinct, key=lambda python: not python.frameworks)


def _answers(start: Callable[[OnLine], Outcome]) -> tuple[list[Python], Outcome]:
    lines: list[str] = []
    outcome = start(lines.append)
    results = filter(None, map(result_in, lines))
    return [result.facts_as(Python) for result in results if result.status == "passed"], outcome

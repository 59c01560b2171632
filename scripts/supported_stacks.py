"""Write docs/reference/supported-stacks.md from the matrix."""

import os
import tempfile
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from envbuild.compatibility.known_builds import Listed, builds
from envbuild.compatibility.supported_targets import capability_spans
from envbuild.matrix.versions import span, version
from envbuild.model.request import Request
from envbuild.model.target import Target

PAGE = Path(__file__).resolve().parents[1] / "docs/reference/supported-stacks.md"
_INTRODUCTION = """# Supported stacks

`python scripts/supported_stacks.py` writes this page from [the matrix](../explanation/compatibility.md).
`envbuild list FRAMEWORK --gpu GPU --driver DRIVER` shows the builds that fit one machine.

Releases with the same facts share a row. GPUs are compute capabilities, less those with a
[known fault](../explanation/compatibility.md#known-faults). The last column is empty where the default package sources
are enough.
"""
_HEADER = "| Releases | CUDA | cuDNN | Python | GPUs | Needs |\n|---|---|---|---|---|---|"


def page() -> str:
    found = builds((), Request(), Target(), vendor=True)
    sections = (
        "\n".join([f"## {name}\n", _HEADER, *_rows(list(entries)), ""])
        for name, entries in groupby(found, lambda entry: entry.framework.name)
    )
    return "\n".join([_INTRODUCTION, *sections])


def _rows(entries: list[Listed]) -> Iterator[str]:
    releases: dict[tuple[str, ...], list[str]] = {}
    for entry in entries:
        releases.setdefault(_facts(entry), []).append(entry.build.version)
    for facts, names in releases.items():
        yield f"| {' | '.join([', '.join(sorted(set(names), key=version)), *facts])} |"


def _facts(entry: Listed) -> tuple[str, ...]:
    needs = {
        "PyTorch's own index": entry.best.from_vendor,
        "`--base`": entry.best.needs_base,
        "MathWorks' image": entry.build.image,
    }
    return (
        span(entry.cudas),
        entry.cudnn,
        span(entry.best.pythons),
        ", ".join(map(span, capability_spans(entry.capabilities(Request())))),
        ", ".join(what for what, needed in needs.items() if needed),
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty:
        os.environ["ENVBUILD_HOME"] = empty  # so that nobody's overlay gets into the page
        PAGE.write_text(page(), "utf-8")

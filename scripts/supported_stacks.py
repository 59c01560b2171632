"""Write docs/reference/supported-stacks.md from the compatibility matrix."""

import os
import tempfile
from itertools import groupby
from pathlib import Path

from envbuild.compatibility.known_builds import KnownBuild, list_known_builds
from envbuild.compatibility.supported_targets import group_capabilities
from envbuild.matrix.versions import format_version_range, parse_version
from envbuild.model.request import Request
from envbuild.model.target import Target

PAGE = Path(__file__).resolve().parents[1] / "docs/reference/supported-stacks.md"
INTRODUCTION = """\
# Supported stacks

<!-- Do not edit. `python scripts/supported_stacks.py` writes this page from matrices/. -->

These are the builds in the [compatibility matrix](../explanation/compatibility.md). To see only
those that fit one machine, run `envbuild list FRAMEWORK --gpu GPU --driver DRIVER`.

Releases with the same requirements share a row. The GPUs column gives compute capabilities, and
omits those with a [known fault](../explanation/compatibility.md#known-faults). The last column is
empty if the build needs nothing but the default index and conda-forge.
"""
TABLE_HEADER = "| Releases | CUDA | cuDNN | Python | GPUs | Needs |\n|---|---|---|---|---|---|"


def render_page() -> str:
    """Return the Markdown of the page, with one table for each framework."""
    all_builds = list_known_builds((), Request(), Target(), vendor=True)
    lines = [INTRODUCTION]
    for name, entries in groupby(all_builds, lambda entry: entry.framework.name):
        lines += [f"## {name}", "", TABLE_HEADER, *render_rows(list(entries)), ""]
    return "\n".join(lines)


def render_rows(entries: list[KnownBuild]) -> list[str]:
    """Return a framework's table rows, merging the releases whose other columns are the same."""
    releases_by_columns: dict[tuple[str, ...], set[str]] = {}
    for entry in entries:
        releases_by_columns.setdefault(describe_build(entry), set()).add(entry.build.version)

    rows = []
    for columns, releases in releases_by_columns.items():
        first_column = ", ".join(sorted(releases, key=parse_version))
        rows.append("| " + " | ".join([first_column, *columns]) + " |")
    return rows


def describe_build(entry: KnownBuild) -> tuple[str, ...]:
    """Return the columns CUDA, cuDNN, Python, GPUs and Needs for one build."""
    capability_ranges = group_capabilities(entry.capabilities(Request()))
    gpus = ", ".join(format_version_range(capabilities) for capabilities in capability_ranges)
    needs = []
    if entry.best.from_vendor:
        needs.append("PyTorch's own index")
    if entry.best.needs_base:
        needs.append("`--base`")
    if entry.build.image:
        needs.append("MathWorks' image")
    return (
        format_version_range(entry.cudas),
        entry.cudnn,
        format_version_range(entry.best.pythons),
        gpus,
        ", ".join(needs),
    )


page = render_page  # ALIAS

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty_home:
        os.environ["ENVBUILD_HOME"] = empty_home  # Keep the user's overlay out of the page.
        PAGE.write_text(render_page(), "utf-8")

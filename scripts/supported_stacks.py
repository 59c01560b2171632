"""Write docs/reference/supported-stacks.md from the compatibility matrix."""

from itertools import groupby
from pathlib import Path

from envbuild.compatibility.known_builds import KnownBuild, list_known_builds
from envbuild.compatibility.supported_targets import group_capabilities
from envbuild.matrix.tables import Matrix, load_shipped_matrix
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
    matrix = load_shipped_matrix()  # The user's overlay must not get into the page.
    all_builds = list_known_builds((), Request(), Target(), vendor=True, matrix=matrix)
    lines = [INTRODUCTION]
    for name, entries in groupby(all_builds, lambda entry: entry.framework.name):
        lines += [f"## {name}", "", TABLE_HEADER, *render_rows(list(entries), matrix), ""]
    return "\n".join(lines)


def render_rows(entries: list[KnownBuild], matrix: Matrix) -> list[str]:
    """Return a framework's table rows, merging the releases whose other columns are the same."""
    releases_by_columns: dict[tuple[str, ...], set[str]] = {}
    for entry in entries:
        columns = describe_build(entry, matrix)
        releases_by_columns.setdefault(columns, set()).add(entry.build.version)

    rows = []
    for columns, releases in releases_by_columns.items():
        first_column = ", ".join(sorted(releases, key=parse_version))
        rows.append("| " + " | ".join([first_column, *columns]) + " |")
    return rows


def describe_build(entry: KnownBuild, matrix: Matrix) -> tuple[str, ...]:
    """Return the columns CUDA, cuDNN, Python, GPUs and Needs for one build."""
    capability_ranges = group_capabilities(entry.supported_capabilities(Request(), matrix), matrix)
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


if __name__ == "__main__":
    PAGE.write_text(render_page(), "utf-8")

"""``envbuild refresh``."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from envbuild.cli.options import shared

if TYPE_CHECKING:
    from envbuild.refresh.learn import Learnt


def refresh(
    frameworks: Annotated[
        list[str] | None,
        Argument(
            metavar="[FRAMEWORK]...",
            help="Default: torch, tensorflow, jax, onnxruntime and cupy.",
            autocompletion=shared.complete_framework,
            show_default=False,
        ),
    ] = None,
    folder: Annotated[
        Path | None,
        Option("--matrix", metavar="DIR", help="For maintainers: edit this folder, not the cache."),
    ] = None,
    index_url: shared.IndexUrl = None,
    extra_index_url: shared.ExtraIndexUrls = None,
    find_links: shared.FindLinks = None,
    mirrors_only: shared.MirrorsOnly = False,
    as_json: shared.Json = False,
) -> int:
    """Learn new releases from their wheels."""
    from envbuild.cli.output import printing
    from envbuild.cli.output.progress_line import progress_display
    from envbuild.indexes.python_index import Index
    from envbuild.indexes.settings import Sources
    from envbuild.matrix.tables import overlay_path, shipped
    from envbuild.refresh.learn import frameworks_named, learn
    from envbuild.refresh.matrix_writer import open_folder, write_rows
    from envbuild.refresh.overlay import save

    matrix = open_folder(folder) if folder else shipped()
    chosen = frameworks_named(frameworks or (), matrix)
    sources = Sources.discover(
        index_url=index_url,
        extra_index_urls=extra_index_url or (),
        find_links=find_links or (),
        mirrors_only=mirrors_only,
    )
    path = folder or overlay_path()
    with progress_display() as progress:
        learnt = learn(chosen, matrix, Index(sources), progress)
        if folder:
            write_rows(learnt.rows, matrix)
        else:
            save(learnt.rows, progress)
    if as_json:
        printing.print_json(_document(learnt, path))
    else:
        _show(learnt, path)
    return 0


def _document(learnt: "Learnt", path: Path) -> dict[str, object]:
    from msgspec import structs

    from envbuild.refresh.rows import fields_of

    added = learnt.rows.frameworks.items()
    return {
        "builds": [{"framework": n, **fields_of(b)} for n, each in added for b in each.builds],
        "companions": [
            {"framework": n, **structs.asdict(p)} for n, each in added for p in each.pairings
        ],
        "cudnn": learnt.rows.cudnn,
        "notes": learnt.notes,
        "path": str(path),
        "downloaded_bytes": learnt.downloaded,
        "wheel_bytes": learnt.wheel_size,
    }


def _show(learnt: "Learnt", path: Path) -> None:
    from envbuild.cli.output import printing
    from envbuild.matrix.versions import span
    from envbuild.util.progress import human_size

    lines = []
    for name, added in learnt.rows.frameworks.items():
        lines += [
            f"{name} {b.version}, CUDA {span(b.cuda)}, Python {span(b.python)}: {b.source}"
            for b in added.builds
        ]
        lines += [
            f"{pair.companion} {', '.join(pair.releases)} for {name} {pair.version}"
            for pair in added.pairings
        ]
    lines += [f"cuDNN {row.cudnn}, CUDA {row.cuda}: {row.source}" for row in learnt.rows.cudnn]
    for line in lines:
        printing.field("Learnt", line)
    for note in learnt.notes:
        printing.field("Note", note)
    if any("unverified" in line for line in lines):
        printing.field(
            "Warning",
            "Unverified values were not read from the wheel: they repeat the release before, "
            "or, for a date, are today's.",
        )
    of_wheels = f", for {human_size(learnt.wheel_size)} of wheels" if learnt.wheel_size else ""
    printing.field("Downloaded", human_size(learnt.downloaded) + of_wheels)
    printing.field("Matrix", f"The rows are in {path}." if lines else "There is nothing to add.")

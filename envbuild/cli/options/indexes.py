"""The options that say which package indexes to download from."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from typer import Option

if TYPE_CHECKING:
    from envbuild.inputs.arguments import IndexArguments

_PANEL = "Package indexes"

IndexUrlOption = Annotated[
    str | None,
    Option(
        "--index-url",
        "-i",
        metavar="URL",
        help="Main Python package index. Default: the one that uv or pip is configured for, or "
        "else PyPI.",
        rich_help_panel=_PANEL,
    ),
]
ExtraIndexUrlOption = Annotated[
    list[str] | None,
    Option(
        "--extra-index-url",
        metavar="URL",
        help="Python package index to search in addition to the main one. Repeatable.",
        rich_help_panel=_PANEL,
    ),
]
FindLinksOption = Annotated[
    list[str] | None,
    Option(
        "--find-links",
        "-f",
        metavar="PATH_OR_URL",
        help="Folder or web page with package files to search in addition to the indexes. "
        "Repeatable.",
        rich_help_panel=_PANEL,
    ),
]
TorchIndexOption = Annotated[
    str | None,
    Option(
        "--torch-index",
        metavar="URL",
        help="Mirror of PyTorch's package index, which has the CUDA builds of torch that PyPI "
        "lacks.",
        rich_help_panel=_PANEL,
    ),
]
# run, verify and export never contact PyTorch's index or another vendor's. They accept this option
# and ignore it, so that a script can pass it to every command.
MirrorsOnlyOption = Annotated[
    bool,
    Option(
        "--mirrors-only",
        help="Download only from the indexes and mirrors configured in pip, uv, conda and apt. "
        "Do not fall back to PyTorch's index or Docker Hub. Same as ENVBUILD_MIRRORS_ONLY=1.",
        rich_help_panel=_PANEL,
    ),
]


@dataclass(frozen=True)
class IndexOptions:
    """Where Python packages are downloaded from."""

    index_url: IndexUrlOption = None
    extra_index_url: ExtraIndexUrlOption = None
    find_links: FindLinksOption = None
    torch_index: TorchIndexOption = None
    mirrors_only: MirrorsOnlyOption = False

    def to_arguments(self) -> "IndexArguments":
        """Convert the options to ``IndexArguments``, which code outside the CLI uses."""
        from envbuild.inputs.arguments import IndexArguments

        return IndexArguments(
            index_url=self.index_url,
            extra_index_urls=tuple(self.extra_index_url or ()),
            find_links=tuple(self.find_links or ()),
            torch_index=self.torch_index,
            mirrors_only=self.mirrors_only,
        )

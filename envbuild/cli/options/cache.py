"""The options with which ``make`` and ``certify`` share built layers through a registry."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from typer import Option

if TYPE_CHECKING:
    from envbuild.model.cache_location import CacheSettings


@dataclass(frozen=True, kw_only=True)
class CacheOptions:
    """``--cache-from`` and ``--cache-to``."""

    cache_from: Annotated[
        list[str] | None,
        Option(
            "--cache-from",
            metavar="REF",
            help="Pull layers from a registry's repository, like registry.example/team/cache, and "
            "build only those that it lacks. Anyone who can push there can change your image. "
            "Repeatable.",
        ),
    ] = None
    cache_to: Annotated[
        str | None,
        Option(
            "--cache-to",
            metavar="REF",
            help="Push the built layers to a registry's repository, so that --cache-from can reuse "
            "them. Any number of images and jobs can share one repository.",
        ),
    ] = None

    def to_settings(self) -> "CacheSettings | None":
        """Validate the options. Return None if neither is given."""
        from envbuild.model.cache_location import CacheSettings

        return CacheSettings.parse(self.cache_from or (), self.cache_to)

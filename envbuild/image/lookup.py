"""Finding an image that the user named on the command line, and the engine that has it."""

from collections.abc import Iterator
from contextlib import contextmanager

from envbuild.engines.discovery import find_engine, find_existing_engine
from envbuild.engines.engine import Engine
from envbuild.engines.images import Image
from envbuild.image.base_image import pull_if_missing
from envbuild.model.image_names import check_image_name
from envbuild.util.errors import BadInputError
from envbuild.util.progress import Progress

_MISSING_IMAGE_HINT = (
    "`envbuild images` lists envbuild's images, --engine chooses another engine, and "
    "--pull fetches an image from its registry."
)


@contextmanager
def open_image(
    ref: str, engine_choice: str | None, progress: Progress, *, pull: bool = False
) -> Iterator[tuple[Engine, Image]]:
    """Yield an engine and the image ``ref`` in it. Raise ``BadInputError`` if it is missing.

    With ``pull``, a missing image is pulled instead, and an engine is installed if there is none.
    """
    check_image_name(ref)
    if pull:
        with find_engine(engine_choice, progress=progress) as engine:
            yield engine, pull_if_missing(engine, ref, progress)
        return
    existing_engine = find_existing_engine(engine_choice, progress)
    if existing_engine is None:
        raise BadInputError(f"There is no image {ref}.", _MISSING_IMAGE_HINT)
    with existing_engine as engine:
        image = engine.image(ref)
        if image is None:
            raise BadInputError(
                f"There is no image {ref} in the engine ({engine.name}).", _MISSING_IMAGE_HINT
            )
        yield engine, image

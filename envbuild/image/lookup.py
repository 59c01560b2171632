"""Finding an image that the user named."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from envbuild.engines.discovery import existing_engine, find_engine
from envbuild.engines.engine import Engine, Image
from envbuild.image.base_image import ensure_own_base
from envbuild.model.request import check_image_name
from envbuild.util.errors import BadInputError
from envbuild.util.progress import Progress


@contextmanager
def open_image(
    ref: str, choice: str | None, progress: Progress, *, pull: bool = False
) -> Iterator[tuple[Engine, Image]]:
    """The engine and the image in it. Only with ``pull`` is either installed or fetched."""
    check_image_name(ref)
    if pull:
        with find_engine(choice, progress=progress) as found:
            yield found, ensure_own_base(found, ref, progress)
        return
    with existing_engine(choice, progress) or nullcontext() as engine:
        if not engine or not (image := engine.image(ref)):
            where = f" in the engine ({engine.name})" if engine else ""
            raise BadInputError(
                f"There is no image {ref}{where}.",
                "`envbuild images` lists envbuild's, --engine chooses another engine, and "
                "--pull fetches one from its registry.",
            )
        yield engine, image

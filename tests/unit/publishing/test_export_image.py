"""A bad export is refused before an engine or Apptainer is looked for or installed."""

from pathlib import Path

import pytest

from envbuild.engines.images import Image
from envbuild.publishing.export_image import export_image, parse_destinations
from envbuild.util.errors import UnavailableError


@pytest.fixture(autouse=True)
def nothing_is_installed(blank_machine):
    yield
    assert not list(blank_machine.glob("envbuild/data/tools/*"))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("-o", "app.tar.gz"), "End it in .tar"),
        (("-o", "app"), "End it in .tar"),
        (("-o", "folder.tar"), "it is a folder"),
        (("-o", "app.tar", "--sbom", "app.tar"), "An SBOM is JSON"),
        (("-o", "a.cdx.json", "--sbom", "b.json"), "Both"),
        (("-o", "APP.Sif"), "There is no image app"),
    ],
)
def test_export_takes_only_names_that_it_knows(cli, flags, words):
    Path("folder.tar").mkdir()
    reply = cli("export", "app", *flags, "--json")
    assert (reply.code, words in reply.err, [*reply.json]) == (2, True, ["error"])


def test_an_image_too_large_for_the_disk_is_not_begun():
    with pytest.raises(UnavailableError, match=r"Writing app\.tar needs about"):
        export_image(
            Image("app", "sha256:00", size=10**18), None, parse_destinations(Path("app.tar"))
        )
    assert not list(Path().iterdir())

"""Bad input is refused before an engine or Apptainer is looked for, let alone installed."""

import struct
from pathlib import Path

import pytest

from envbuild.engines.engine import Image
from envbuild.publishing.export_image import destinations, export
from envbuild.util.errors import UnavailableError


@pytest.fixture(autouse=True)
def nothing_is_installed(blank_machine):
    yield
    assert not list(blank_machine.glob("envbuild/data/tools/*"))


def header(architecture=b"02", length=0):
    return (
        b"#".ljust(32)
        + b"SIF_MAGIC\0"
        + b"01\0"
        + architecture
        + struct.pack("<65xqq", 128, length)
    )


@pytest.mark.parametrize("tags", [(), ("app:1.2",), ("team/app", "localhost/app")])
def test_a_push_needs_a_registry(cli, tags):
    reply = cli("make", "cupy", "--push", *(f"--tag={tag}" for tag in tags))
    assert (reply.code, "names a registry" in reply.err) == (2, True)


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
        export(Image("app", "sha256:00", size=10**18), None, destinations(Path("app.tar")))
    assert not list(Path().iterdir())


@pytest.mark.parametrize("command", ["run", "verify"])
@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "There is no file"),
        (b"", "not in Apptainer's format"),
        (b"<html>" * 99, "not in Apptainer's format"),
        (header(b"04"), "not for x86-64"),
        (header(length=1), "cut short"),
        (header()[:60], "cut short"),
    ],
)
def test_a_damaged_sif_is_named(cli, command, content, words):
    if content is not None:
        Path("my app.SIF").write_bytes(content)
    reply = cli(command, "my app.SIF")
    assert (reply.code, words in reply.err) == (2, True)


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("-p80:8888", "cannot map"),
        ("-p127.0.0.1:8888:8888", "cannot map"),
        ("-ea;b=1", "cannot set a variable"),
        ("-vcache:/cache", "no named volumes"),
        ("-v.:/in:exec", "cannot mount"),
        ("-v./absent:/in", "absent to mount"),
    ],
)
def test_what_apptainer_cannot_do_is_not_ignored(cli, flag, words):
    Path("app.sif").write_bytes(header())
    reply = cli("run", flag, "app.sif")
    assert (reply.code, words in reply.err) == (2, True)

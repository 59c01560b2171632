import io
import tarfile

import pytest

from envbuild.engines.container_job import ContainerJob


def add_file(archive):
    member = tarfile.TarInfo("work/zeros")
    member.size = 3000
    archive.addfile(member, io.BytesIO(bytes(3000)))


def packed():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        add_file(archive)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "contents",
    [{"files": {"/work/zeros": bytes(3000)}}, {"folder": add_file}, {"folder": packed()}],
)
def test_nothing_follows_the_end_marker_of_an_archive(contents):
    # Podman stops reading there, and fails if it cannot pass the rest on.
    [content] = (file.read() for file in ContainerJob("image", [], 0, **contents).input_archives())
    header, data, end_marker = 512, 3072, 1024
    assert len(content) == header + data + end_marker
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        assert archive.extractfile("work/zeros").read() == bytes(3000)

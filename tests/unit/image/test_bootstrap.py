import tarfile

import pytest

from envbuild.image.bootstrap import write_unpacked_system
from envbuild.util.errors import BadInputError
from tests.support.debian import deb_content


def test_packages_are_unpacked_into_a_merged_usr_and_belong_to_root(tmp_path):
    link = tarfile.TarInfo()
    link.type, link.linkname = tarfile.LNKTYPE, "./bin/gzip"
    members = {"./bin/gzip": b"program", "./bin/gunzip": link, "./usr/share/man/gzip.1": b"page"}
    (tmp_path / "gzip_1.deb").write_bytes(deb_content(members))
    write_unpacked_system([tmp_path / "gzip_1.deb"], b"script", tmp_path / "base.tar")
    with tarfile.open(tmp_path / "base.tar") as archive:
        assert archive.getmember("bin").linkname == "usr/bin"
        assert archive.extractfile("usr/bin/gunzip").read() == b"program"
        assert "opt/envbuild-bootstrap/gzip_1.deb" in archive.getnames()
        assert "usr/share/man/gzip.1" not in archive.getnames()
        assert {(member.uid, member.gid) for member in archive} == {(0, 0)}


@pytest.mark.parametrize("content", [b"", b"<html>" * 50, deb_content({"a": b"b"})[:250]])
def test_what_is_no_package_is_named(tmp_path, content):
    (tmp_path / "bad_1.deb").write_bytes(content)
    with pytest.raises(BadInputError, match=r"bad_1\.deb is not a Debian package"):
        write_unpacked_system([tmp_path / "bad_1.deb"], b"", tmp_path / "base.tar")

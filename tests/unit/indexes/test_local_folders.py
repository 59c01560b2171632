import hashlib

from envbuild.indexes.local_folders import find_local_conda_package, find_local_wheel
from envbuild.indexes.settings import Sources

FILE = "a-1+x-py3-none-any.whl"
SHA256 = hashlib.sha256(b"wheel").hexdigest()


def test_a_wheel_in_a_folder_must_have_the_locked_hash(tmp_path):
    (tmp_path / FILE).write_bytes(b"wheel")
    sources = Sources(find_links=(tmp_path.as_uri(),))
    assert find_local_wheel(sources, "a", FILE, SHA256) == tmp_path / FILE
    assert find_local_wheel(sources, "a", FILE, "0" * 64) is None


def test_a_wheel_behind_the_page_of_a_local_index(tmp_path):
    (tmp_path / FILE).write_bytes(b"wheel")
    (tmp_path / "a").mkdir()
    link = f"../{FILE.replace('+', '%2B')}#sha256={SHA256}"
    (tmp_path / "a/index.html").write_text(f'<a href="{link}">a</a>')
    assert (
        find_local_wheel(Sources(index_url=tmp_path.as_uri()), "a", FILE, SHA256) == tmp_path / FILE
    )


def test_a_package_in_a_local_channel(tmp_path):
    (tmp_path / "noarch").mkdir()
    (tmp_path / "noarch/a-1-0.conda").touch()
    sources = Sources(conda_channel=tmp_path.as_uri())
    assert (
        find_local_conda_package(sources, "noarch", "a-1-0.conda")
        == tmp_path / "noarch/a-1-0.conda"
    )
    assert find_local_conda_package(sources, "noarch", "b-1-0.conda") is None

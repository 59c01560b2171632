import re
import shutil
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler

import pytest
from msgspec import structs

from envbuild.image import disk_space
from envbuild.image.prefetch import UnapprovedUrlError, prefetch_locked_files
from envbuild.image.render_context import render, render_untrusted
from envbuild.image.untrusted_build import build_untrusted
from envbuild.indexes.local_folders import sha256_of
from envbuild.indexes.python_index import find_pytorch_index_url
from envbuild.indexes.settings import Sources
from envbuild.matrix.tables import load_shipped_matrix
from envbuild.model.conda_package import CondaPackage
from envbuild.model.lock import LockedFile
from envbuild.util.errors import BadInputError, EnvbuildError, UnavailableError
from envbuild.util.progress import SILENT, Progress
from tests.support.wheels import Index, write_wheel


@pytest.fixture
def index(tmp_path):
    with Index(tmp_path / "index", password="correct-horse-battery") as server:
        yield server


@pytest.fixture
def elsewhere(tmp_path):
    """A server that only the lock names."""
    with Index(tmp_path / "elsewhere") as server:
        yield server


@pytest.fixture
def lock_of(sample_lock):
    def lock_of(*paths, size=1, server=None, **changes):
        wheels = tuple(
            LockedFile(name, "1.0", path.name, sha256_of(path), size, "packages", url)
            for path in paths
            for name in [path.name.partition("-")[0]]
            for url in [server and f"{server.url}/{name}/{path.name}"]
        )
        return structs.replace(sample_lock, **{"conda": (), "wheels": wheels} | changes)

    return lock_of


def fetched(lock, progress=SILENT, **sources):
    found = prefetch_locked_files(lock, Sources(**sources), progress)
    return {place: path.read_bytes() for place, path in found.items()}


def placed(*paths):
    return {f"layers/packages/{path.name}": path.read_bytes() for path in paths}


def test_files_come_from_the_sources_once(lock_of, index, tmp_path):
    wheel, enclosed = index.add("one", "1.0"), write_wheel(tmp_path / "enclosed", "two", "1.0")
    conda = index.folder / "conda/noarch/three-1-0.conda"
    conda.parent.mkdir(parents=True)
    conda.write_bytes(b"never unpacked")
    package = CondaPackage("three", "1", "noarch", conda.name, sha256_of(conda), 1)
    lock = lock_of(wheel, enclosed, conda=(package,))
    sources = {
        "index_url": index.url,
        "find_links": (enclosed.parent.as_uri(),),
        "conda_channel": f"{index.url}/conda",
    }
    expected = placed(wheel, enclosed) | {"layers/python/three-1-0.conda": b"never unpacked"}
    assert fetched(lock, **sources) == expected
    index.requests.clear()
    assert fetched(lock, **sources) == expected
    assert index.requests == []


@pytest.mark.parametrize("size", [0, 1, 10**18])
def test_the_locks_sizes_are_ignored(lock_of, index, size):
    wheel, reports, progress = index.add("one", "1.0"), [], Progress()
    progress.downloaded = lambda *report: reports.append(report)
    assert fetched(lock_of(wheel, size=size), progress, index_url=index.url) == placed(wheel)
    assert reports == [("one", wheel.stat().st_size, wheel.stat().st_size)]


def test_a_file_too_big_for_the_disk_is_refused_before_it_is_downloaded(lock_of, index):
    wheel = index.add("one", "1.0")
    lock = lock_of(wheel)
    with wheel.open("wb") as sparse:
        sparse.truncate(4 * 10**12)
    with pytest.raises(UnavailableError, match=r"needs about 4000\.0 GB of disk"):
        fetched(lock, index_url=index.url)


def test_a_download_without_end_is_cut_off(lock_of, elsewhere, monkeypatch):
    class Endless(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
            while True:
                self.wfile.write(bytes(2**16))

    lock = lock_of(elsewhere.add("one", "1.0"), server=elsewhere)
    elsewhere.RequestHandlerClass = Endless
    usage = shutil.disk_usage("/")._replace(free=10**7)
    monkeypatch.setattr("shutil.disk_usage", lambda folder: usage)
    with pytest.raises(UnavailableError, match="it sends more than 5 MB"):
        fetched(lock, no_index=True, wheel_urls=(lock.wheels[0].url,))


def test_a_wheel_counts_on_the_engines_disk_as_what_it_unpacks_to(lock_of, tmp_path):
    class Empty:
        layer_copies = 0
        images = list

    def needed(code):
        wheel = write_wheel(tmp_path, "one", "1.0")
        with zipfile.ZipFile(wheel, "a", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("one/data", code)
        files = {f"layers/packages/{wheel.name}": wheel}
        context = render_untrusted(lock_of(wheel), load_shipped_matrix())[1]
        return disk_space.estimate_build_space(Empty(), context, no_cache=False, files=files)

    assert needed(bytes(10**7)) - needed(b"") == pytest.approx(10**7, rel=0.01)


def test_a_locks_url_is_not_contacted_unless_approved(lock_of, index, elsewhere):
    wheels = elsewhere.add("one", "1.0"), elsewhere.add("two", "1.0")
    lock = lock_of(*wheels, server=elsewhere)
    with pytest.raises(UnapprovedUrlError) as refused:
        fetched(lock, index_url=index.url)
    assert refused.value.urls == tuple(wheel.url for wheel in lock.wheels)
    assert elsewhere.requests == []
    assert fetched(lock, index_url=index.url, wheel_urls=refused.value.urls) == placed(*wheels)


def test_the_sources_come_before_even_an_approved_url(lock_of, index, elsewhere):
    lock = lock_of(wheel := index.add("one", "1.0"), server=elsewhere)
    assert fetched(lock, index_url=index.url, wheel_urls=(lock.wheels[0].url,)) == placed(wheel)
    assert elsewhere.requests == []


def test_another_file_of_that_name_in_the_sources_is_passed_over(lock_of, index, elsewhere):
    other = index.add("one", "1.0")
    lock = lock_of(wheel := elsewhere.add("one", "1.0", code="longer = True"), server=elsewhere)
    sources = {"index_url": index.url, "find_links": (other.parent.as_uri(),)}
    with pytest.raises(UnapprovedUrlError):
        fetched(lock, **sources)
    assert fetched(lock, **sources, wheel_urls=(lock.wheels[0].url,)) == placed(wheel)


def test_a_wrong_or_missing_file_is_named(lock_of, index, elsewhere):
    lock = lock_of(elsewhere.add("one", "1.0"))
    with pytest.raises(UnavailableError, match=r"indexes lack one-1\.0-py3-none-any\.whl"):
        fetched(lock, index_url=index.url)
    index.add("one", "1.0", code="changed = True")
    with pytest.raises(EnvbuildError, match=f"should have {lock.wheels[0].sha256}"):
        fetched(lock, index_url=index.url)


def test_a_vendors_build_comes_from_its_index(lock_of, index, elsewhere):
    wheel = elsewhere.add("torch", "1.0", under="cu126")
    lock = lock_of(wheel, vendor_variant="cu126")
    assert fetched(lock, index_url=index.url, torch_index=elsewhere.url) == placed(wheel)


def test_uv_names_the_vendors_index_without_asking_it():
    assert re.fullmatch(r"https://[a-z.]+/whl/cu126", find_pytorch_index_url(Sources(), "cu126"))


def test_a_login_for_https_is_not_sent_to_a_locks_plain_url(lock_of, index):
    wheel = index.add("one", "1.0")
    url = f"http://127.0.0.1:{index.server_port}/one/{wheel.name}"
    sources = Sources(index.url.replace("http", "https"), no_index=True, wheel_urls=(url,))
    with pytest.raises(UnavailableError, match="401"):
        prefetch_locked_files(lock_of(wheel), sources, SILENT)
    assert prefetch_locked_files(lock_of(wheel), replace(sources, index_url=index.url), SILENT)


def test_the_trusted_build_holds_nothing_of_the_lock_but_its_debian_packages(sample_lock):
    other = structs.replace(sample_lock, conda=sample_lock.conda[:1], wheels=())
    assert (
        render_untrusted(sample_lock, load_shipped_matrix())[0].files
        == render_untrusted(other, load_shipped_matrix())[0].files
    )
    trusted, sealed = render_untrusted(
        structs.replace(sample_lock, apt_requested=("tree",)), load_shipped_matrix()
    )
    assert b"apt.sh tree" in trusted.files["Dockerfile"]
    assert not re.search(rb"type=secret|apt\.sh", sealed.files["Dockerfile"])


def test_a_sealed_layer_is_not_counted_on_for_an_ordinary_image(sample_lock):
    assert not set(render(sample_lock).layer_digests) & set(
        render_untrusted(sample_lock, load_shipped_matrix())[1].layer_digests
    )


def test_a_variable_that_no_framework_sets_is_refused(sample_lock):
    lock = structs.replace(sample_lock, variables={"LD_PRELOAD": "/x.so", "XLA_FLAGS": "-x"})
    with pytest.raises(BadInputError, match="sets LD_PRELOAD in the image"):
        build_untrusted(lock, None, Sources(), matrix=load_shipped_matrix())

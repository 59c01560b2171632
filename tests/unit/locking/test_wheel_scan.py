"""Wheels on a loopback index are read by range requests, and judged before the download."""

import hashlib
import io
import struct
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.utils import parse_wheel_filename

from envbuild.engines.trial_program import ELF_MACHINES
from envbuild.indexes.python_index import IndexFile, PackageIndexes
from envbuild.indexes.settings import Sources
from envbuild.locking.wheel_scan import archive_scan
from envbuild.locking.wheel_scan.scanner import find_cached_scan, scan_wheel
from envbuild.locking.wheel_scan.wheel_fit import judge_wheels
from envbuild.matrix.tables import load_shipped_matrix
from envbuild.model.target import Target
from envbuild.model.verdict import FITS
from envbuild.nvidia.fatbin import FatbinScanner
from envbuild.workloads.probes.binaries import read_binary
from tests.support.cuda_wheels import LINUX_TAG, add_cuda_wheel, cuda_library, fat_binary, noise
from tests.support.emulation import REAL_PLATFORM
from tests.support.ranged import RangedIndex, wheel_bytes

MB = 2**20
WHEEL = f"demo-1.0-{LINUX_TAG}.whl"


class Shelf(RangedIndex):
    """An index with the one package ``demo``."""

    def __init__(self):
        super().__init__()
        self.indexes = PackageIndexes(Sources(index_url=self.url))

    def add_members(self, members, tag=LINUX_TAG, **details):
        self.add("demo", "1.0", tags=[tag], members=members, **details)

    @property
    def file(self):
        return self.indexes.list_files("demo")[0]

    @property
    def share_sent(self):
        return self.bytes_sent / self.file.size

    def scan(self, **options):
        return scan_wheel(self.file, self.indexes, **options)

    def scan_bytes(self, content):
        return scan_wheel(file_at(self.put(WHEEL, content)), self.indexes, thorough=True)

    def judge(self, gpu, driver=None):
        machines = Target.parse([gpu], driver).machines
        files = {"demo": self.file}
        return judge_wheels(files, machines, None, self.indexes, load_shipped_matrix())[
            "demo"
        ].verdict

    def causes(self, gpu, driver=None):
        return [problem.cause for problem in self.judge(gpu, driver).problems]


@pytest.fixture
def shelf():
    with Shelf() as index:
        yield index


def file_at(url, **fields):
    _, version, _, tags = parse_wheel_filename(WHEEL)
    return IndexFile(WHEEL, url, version, tags, **fields)


def zipped(members, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "members",
    [
        lambda: {"demo/lib.so": cuda_library("sm_80 sm_90", after=2 * MB)},
        lambda: {"demo/lib.so": cuda_library("sm_80 sm_90"), "demo/weights.bin": noise(2 * MB)},
        lambda: {"demo/lib.so": cuda_library("sm_80", code_size=2 * MB)},
    ],
    ids=["data in the library", "data beside it", "one large kernel"],
)
def test_a_wheel_is_refused_for_the_wrong_gpu_with_under_a_tenth_downloaded(shelf, members):
    shelf.add_members(members())
    (problem,) = shelf.judge("T4").problems
    assert problem.cause == "arch-unsupported"
    assert "demo 1.0" in problem.message
    assert "it starts at sm_80" in problem.message
    assert shelf.share_sent < 0.1
    assert shelf.causes("A100") == []


def test_a_wheel_is_accepted_from_its_first_kernels(shelf):
    add_cuda_wheel(shelf, "demo", "1.0", ["sm_75 sm_80"] * 300, code_size=2**12)
    assert shelf.causes("T4") == []
    assert shelf.scan().binaries[0].partial


def test_a_stored_library_is_read_by_jumping_over_its_code():
    library = cuda_library(["sm_80 sm_90"] * 2, code_size=MB, before=4 * MB)
    with Shelf() as shelf:
        scan = shelf.scan_bytes(zipped({"demo/lib.so": library}, zipfile.ZIP_STORED))
    assert (scan.binaries[0].fatbins, scan.is_complete) == ({"sm_80 sm_90": 2}, True)
    assert shelf.bytes_sent < len(library) / 10


LATE_GENERAL_PATH = ["sm_80 sm_90"] * 12 + ["sm_70 sm_75 sm_80 sm_90"] * 8


def test_the_rest_is_read_before_a_refusal(shelf):
    add_cuda_wheel(shelf, "demo", "1.0", LATE_GENERAL_PATH, code_size=2**16)
    assert shelf.scan().binaries[0].targets == ("sm_80", "sm_90")
    assert shelf.causes("T4") == []
    assert shelf.causes("P100") == ["arch-unsupported"]


def test_the_reading_stops_once_the_wheel_is_seen_to_run(shelf, monkeypatch):
    monkeypatch.setattr("envbuild.locking.wheel_scan.binary_scan._STEP_BYTES", 2**16)
    add_cuda_wheel(shelf, "demo", "1.0", ["sm_90a"] * 12 + ["sm_75"] * 40, code_size=2**16)
    assert shelf.judge("T4") == FITS
    assert shelf.scan().binaries[0].partial


def test_what_is_too_large_to_read_is_left_to_the_audit(shelf, monkeypatch):
    monkeypatch.setattr(archive_scan, "THOROUGH_LIMIT", 1000)
    add_cuda_wheel(shelf, "demo", "1.0", LATE_GENERAL_PATH, code_size=2**16)
    verdict = shelf.judge("T4")
    assert verdict.problems == ()
    assert "the audit will decide" in verdict.warnings[0]


@pytest.mark.parametrize(
    ("gpu", "driver", "cause"),
    [("T4", "535", "driver-too-old"), ("V100", None, "arch-unsupported")],
)
def test_the_cuda_version_refuses_without_reading_on(shelf, gpu, driver, cause):
    files = ["sm_75 sm_80"] * 20
    add_cuda_wheel(shelf, "demo", "1.0", files, needs=["libcudart.so.13"], code_size=2**16)
    assert shelf.causes(gpu, driver) == [cause]
    assert shelf.scan().binaries[0].partial


def test_only_the_binary_that_decides_is_read_on(shelf):
    general = cuda_library(["sm_80 sm_90"] * 30, code_size=2**16)
    attention = cuda_library(["sm_80 compute_80"] * 20, ptx="8.7", code_size=2**16)
    shelf.add_members({"demo/general.so": general, "demo/attention.so": attention})
    assert shelf.causes("H100", "550") == ["ptx-too-new"]
    assert shelf.scan().unfinished == ("demo/general.so",)


def test_a_binary_beyond_the_largest_is_read_before_a_refusal(shelf):
    members = {f"demo/fast{n}x.so": cuda_library("sm_90a", after=99) for n in range(30)}
    shelf.add_members(members | {"demo/general.so": cuda_library("sm_75 sm_80")})
    assert shelf.causes("T4") == []


def test_the_lock_and_the_audit_read_the_same(shelf, tmp_path):
    library = cuda_library(["sm_75 sm_80 compute_80"] * 3 + ["sm_90a"], ptx="8.4")
    shelf.add_members({"demo/lib.so": library})
    # The audit reads only the libraries for the processor that it runs on.
    native = bytearray(library)
    struct.pack_into("<H", native, 18, ELF_MACHINES[REAL_PLATFORM])
    (tmp_path / "lib.so").write_bytes(native)
    installed = read_binary(str(tmp_path / "lib.so"))
    (remote,) = shelf.scan().binaries
    assert (remote.runtime, remote.ptx) == ("12.0", {"compute_80": "8.4"})
    for key in installed.keys() - {"path"}:
        value = getattr(remote, key)
        assert (list(value) if isinstance(value, tuple) else value) == installed[key]


def test_libraries_are_told_apart_by_how_they_are_needed(shelf):
    needs = ["libcudart-9335f6a2.so.12.4.127", "libcublas.so.12", "libm.so.6"]
    library = cuda_library("sm_80", needs=needs, opens=["libcudnn.so.9", "libcurl.so.4"])
    shelf.add_members({"demo/lib.so": library, f"demo.libs/{needs[0]}": cuda_library("sm_52")})
    scan = shelf.scan()
    assert [(binary.file, binary.runtime) for binary in scan.binaries] == [("lib.so", "12.4")]
    assert scan.linked_libraries == ("libcublas.so.12",)
    assert scan.loaded_libraries == ("libcudnn.so.9",)
    assert scan.bundled_libraries == (needs[0],)


def without_names(library, versions=b""):
    """The library as patchelf leaves it: only the hashes of the symbol versions are still there."""
    start, end = library.index(b"\0__cuda"), library.index(b"GLIBC_2.2.5") + 12
    table = versions + struct.pack("<IHHII", 0x09691A75, 0, 2, 0, 0)
    return library[:start] + b"X" * 512 + table + library[end:]


CUDART_12 = struct.pack("<IHHII", 0x0FF3DB22, 0, 3, 0, 0)


@pytest.mark.parametrize(
    ("versions", "requires", "is_found"),
    [(CUDART_12, [], True), (b"", ["nvidia-cublas-cu12"], True), (b"", ["numpy"], False)],
    ids=["by symbol versions", "by metadata", "no sign of CUDA"],
)
def test_a_library_that_auditwheel_changed(shelf, versions, requires, is_found):
    library = without_names(cuda_library("sm_80", before=2**18, after=2**12), versions)
    shelf.add_members({"demo/lib.so": library}, requires=requires)
    assert shelf.scan().uses_cuda is is_found


def test_a_static_runtime_is_known_by_its_imports(shelf):
    library = cuda_library("sm_80", needs=[], before=2**18)
    library = library.replace(b"__cudaRegisterFatBinary", b"mkfifo\0shm_open\0_dlsym\0")
    shelf.add_members({"demo/lib.so": library})
    assert shelf.scan().binaries[0].targets == ("sm_80",)


def test_a_small_library_that_opens_cuda_itself_is_read_in_a_wheel_for_cuda(shelf):
    library = cuda_library("sm_80", needs=[], before=2**18)
    library = library.replace(b"__cudaRegisterFatBinary", b"dlsym".ljust(23, b"\0"))
    shelf.add_members({"demo/lib.so": library}, requires=["nvidia-cuda-runtime-cu12"])
    assert shelf.scan().binaries[0].targets == ("sm_80",)


def test_a_program_is_read_like_a_library(shelf):
    program = zipfile.ZipInfo("demo-1.0.data/scripts/server")
    program.external_attr = 0o755 << 16
    assert shelf.scan_bytes(zipped({program: cuda_library("sm_80")})).binaries[0].file == "server"


def test_an_ordinary_wheel_costs_a_few_small_requests(shelf):
    library = cuda_library([], needs=["libm.so.6"], before=2**18)
    shelf.add_members({f"demo/module{n}.so": library for n in range(12)})
    assert not shelf.scan().uses_cuda
    assert len(shelf.requests) <= 10
    assert shelf.share_sent < 0.1


@pytest.mark.parametrize(("padding", "is_read"), [(0, False), (MB, True)])
def test_a_wheel_that_is_tagged_as_pure_is_read_unless_it_is_small(shelf, padding, is_read):
    shelf.add_members({"demo/lib.so": cuda_library("sm_80", after=padding)}, tag="py3-none-any")
    assert shelf.scan().uses_cuda is is_read


def test_a_wheel_is_read_once_and_again_if_the_cache_is_damaged(shelf, tmp_path, monkeypatch):
    monkeypatch.setenv("ENVBUILD_HOME", str(tmp_path))
    add_cuda_wheel(shelf, "demo", "1.0", "sm_80")
    first = shelf.scan()
    shelf.requests.clear()
    assert shelf.scan() == find_cached_scan(shelf.file.sha256) == first
    assert shelf.requests == []
    (cached,) = tmp_path.rglob("*.json")
    cached.write_text("{")
    assert shelf.scan() == first


def test_a_hash_from_the_index_is_never_a_path(shelf, tmp_path, monkeypatch):
    monkeypatch.setenv("ENVBUILD_HOME", str(tmp_path))
    shelf.add_members({"demo/lib.so": cuda_library("sm_80")}, hashes={"sha256": "/../../x"})
    assert shelf.scan().uses_cuda
    assert not list(tmp_path.rglob("*.json"))


def test_an_index_without_range_requests(shelf):
    shelf.ranges = False
    add_cuda_wheel(shelf, "demo", "1.0", "sm_80")
    assert shelf.causes("T4") == ["arch-unsupported"]


def test_a_wheel_in_a_folder(shelf, tmp_path):
    path = tmp_path / WHEEL
    path.write_bytes(wheel_bytes("demo", "1.0", members={"demo/lib.so": cuda_library("sm_80")}))
    assert scan_wheel(file_at(path.as_uri()), shelf.indexes).binaries[0].targets == ("sm_80",)


def test_a_wheel_that_is_out_of_reach_is_not_remembered(shelf):
    file = file_at(f"{shelf.url}/files/{WHEEL}", sha256=hashlib.sha256().hexdigest())
    # This text goes into a lock's notes, so it has no URL.
    error = scan_wheel(file, shelf.indexes).error
    assert error == f"{file.name} could not be read from its server."
    assert find_cached_scan(file.sha256) is None


def test_a_wheel_that_cannot_be_read_is_not_refused_and_the_user_is_told(shelf):
    add_cuda_wheel(shelf, "demo", "1.0", "sm_80")
    shelf.files.clear()
    verdict = shelf.judge("T4")
    assert verdict.problems == ()
    assert verdict.warnings[0].startswith("Only the audit can check demo 1.0")


SOUND = zipped({"demo/lib.so": cuda_library(["sm_80 compute_80"] * 3)})


@pytest.mark.parametrize(
    "content",
    [SOUND[:-30], SOUND[200:], SOUND[:41] + b"\xff" + SOUND[42:], b"<html>"],
    ids=["no end", "no start", "damaged inside", "a web page"],
)
def test_a_damaged_wheel_gives_an_error_that_names_it(shelf, content):
    assert shelf.scan_bytes(content).error.startswith(f"{WHEEL} cannot be read")


def test_no_changed_byte_gives_a_traceback(shelf, tmp_path):
    path = tmp_path / WHEEL
    outcomes = set()
    stored = zipped({"demo/lib.so": cuda_library("sm_80", code_size=8)}, zipfile.ZIP_STORED)
    for content in (SOUND, stored):
        for position in range(0, len(content), 3):
            path.write_bytes(content[:position] + b"\xff" + content[position + 1 :])
            scan = scan_wheel(file_at(path.as_uri()), shelf.indexes, thorough=True)
            outcomes.add((scan.error is None, scan.uses_cuda))
    assert outcomes == {(True, True), (True, False), (False, False)}


def test_a_zip_bomb_is_not_unpacked(shelf, monkeypatch):
    monkeypatch.setattr("envbuild.locking.wheel_scan.member_stream._FREE_INFLATED_BYTES", MB)
    head = b"\x7fELF\2\1".ljust(64, b"\0") + b"__cudaRegisterFatBinary\0GLIBC_2.2.5\0"
    bomb = zipped({"demo/lib.so": head + bytes(16 * MB) + fat_binary("sm_80")})
    scan = shelf.scan_bytes(bomb)
    assert (scan.binaries, scan.unread) == ((), ("demo/lib.so",))


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 300))
def test_fat_binaries_are_found_across_any_chunks(size):
    false_header = fat_binary("sm_52")[:16] + bytes(2000)
    content = false_header + fat_binary("sm_75 compute_90") + bytes(7) + fat_binary("sm_90a") * 2
    fatbins = FatbinScanner()
    for offset in range(0, len(content), size):
        fatbins.feed(content[offset : offset + size], offset)
    assert fatbins.tally.summarize()["fatbins"] == {"compute_90 sm_75": 1, "sm_90a": 2}

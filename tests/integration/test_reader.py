"""The fat-binary reader against NVIDIA's own tools."""

import random
import struct
import subprocess

import pytest

from benchmarks.fatbin import parse_cuobjdump_targets
from envbuild.workloads.probes import binaries
from tests.support import tools
from tests.support.marks import large

MAGIC = b"\x50\xed\x55\xba"
KERNEL = "__global__ void twice(float* values) { values[threadIdx.x] *= 2; }\n"
TARGETS = ["compute_80", "compute_90a", "sm_100f", "sm_120", "sm_75", "sm_90a"]


@pytest.fixture(scope="module")
def nvidia(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nvidia")
    toolkit = "cuda-toolkit[nvcc,nvvm,crt,cudart,cccl,nvjpeg]==13.0.2"
    tools.install(f"--target={folder}", toolkit, "nvidia-cuda-cuobjdump", "nvidia-nvjpeg-cu12")
    return folder


def compiled(nvidia, path, *flags):
    path.with_suffix(".cu").write_text(KERNEL)
    command = [nvidia / "nvidia/cu13/bin/nvcc", "-shared", "-Xcompiler=-fPIC", "-cudart=none"]
    command += [f"-gencode=arch={t.replace('sm', 'compute')},code={t}" for t in TARGETS]
    subprocess.run([*command, *flags, "-o", path, path.with_suffix(".cu")], check=True)
    return path


def dumped(nvidia, path):
    command = [nvidia / "nvidia/cu13/bin/cuobjdump", "--list-elf", "--list-ptx", path]
    return parse_cuobjdump_targets(
        subprocess.run(command, capture_output=True, text=True, check=True).stdout
    )


def without_f(targets):
    """cuobjdump does not show that suffix."""
    return {name.removesuffix("f") for name in targets}


@pytest.mark.parametrize(
    "compression",
    [pytest.param("none", marks=large), pytest.param("speed", marks=large), "size"],
    ids=["plain", "lz4", "zstd"],
)
def test_it_reads_what_nvcc_was_asked_for(nvidia, tmp_path, compression):
    flags = [f"--compress-mode={compression}"] + ["-Xfatbin=-compress-all"] * (
        compression != "none"
    )
    path = compiled(nvidia, tmp_path / "lib.so", *flags)
    content = path.read_bytes()
    [first_entry] = struct.unpack_from("<56xQ", content, content.index(MAGIC))
    assert first_entry & 0xA000 == {"none": 0, "speed": 0x2000, "size": 0x8000}[compression]
    found = binaries.read_binary(str(path))
    assert (found["targets"], set(found["ptx"].values())) == (TARGETS, {"9.0"})
    assert without_f(found["targets"]) == without_f(dumped(nvidia, path))


@pytest.mark.parametrize("file", ["nvjpeg/lib/libnvjpeg.so.12", "cu13/lib/libnvjpeg.so.13"])
def test_it_agrees_with_cuobjdump_on_a_real_wheel(nvidia, file):
    path = nvidia / "nvidia" / file
    targets = binaries.read_binary(str(path))["targets"]
    assert len(targets) > 5
    assert without_f(targets) == without_f(dumped(nvidia, path))


@large
def test_a_real_library_that_is_cut_or_corrupt_is_a_finding(nvidia, tmp_path):
    whole = compiled(nvidia, tmp_path / "lib.so").read_bytes()
    path, chance = tmp_path / "damaged.so", random.Random(0)
    for length in range(0, len(whole), 97):
        path.write_bytes(whole[:length])
        assert "error" in binaries.read_binary(str(path))
    fat = whole.index(MAGIC)
    headers = [*range(64), *range(fat, fat + 128), *range(len(whole) - 2048, len(whole))]
    endings = set()
    for _ in range(3000):
        damaged = bytearray(whole)
        for position in chance.sample(headers, 4):
            damaged[position] = chance.choice([0, 255, chance.randrange(256)])
        path.write_bytes(damaged)
        found = binaries.read_binary(str(path))
        endings.add(("error" in found, "targets" in found))
    assert endings == {(True, False), (False, True)}

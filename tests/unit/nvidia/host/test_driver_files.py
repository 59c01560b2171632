import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from envbuild.nvidia.host import kernel_module, libcuda
from envbuild.nvidia.host.description import ReportedGpu
from envbuild.nvidia.host.driver_files import device_groups, find_driver_files
from envbuild.nvidia.host.visible_gpus import GpuDevice
from envbuild.util.errors import UnavailableError
from tests.support.gpu import compile_library

RELEASE = "580.65.06"
DEBIAN = f"usr/lib/{os.uname().machine}-linux-gnu"


@pytest.fixture(autouse=True)
def root(blank_machine, monkeypatch):
    """A loaded module with two GPUs, and no libraries yet."""
    root = blank_machine.resolve()
    monkeypatch.setattr(kernel_module, "ROOT", root)
    monkeypatch.setattr(libcuda, "uuids_fastest_first", list)
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    write(root / "proc/driver/nvidia/version", f"NVRM version: Module  {RELEASE}  Sat\n".encode())
    write(root / "proc/driver/nvidia/gpus/0000:1a:00.0/information", b"Device Minor: \t 1\n")
    for node in ("nvidiactl", "nvidia-uvm", "nvidia0", "nvidia1"):
        write(root / "dev" / node)
    return root


def write(path, content=b"\x7fELF\x02", mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    path.chmod(mode)
    return path


def libraries():
    return {Path(inside).name: path for inside, path in find_driver_files().files.items()}


def test_debians_scattered_libraries_arrive_under_their_names(root):
    cuda = write(root / DEBIAN / f"nvidia/current/libcuda.so.{RELEASE}")
    nvvm = write(cuda.with_name("libnvidia-nvvm70.so.4"))
    nvml = write(cuda.with_name(f"libnvidia-ml.so.{RELEASE}"))
    (root / DEBIAN / "libnvidia-ml.so.1").symlink_to(nvml)
    gpucomp = write(root / DEBIAN / f"libnvidia-gpucomp.so.{RELEASE}")
    write(root / DEBIAN / "libnvidia-ptxjitcompiler.so.535.104.05")
    write(root / DEBIAN / f"libcudart.so.{RELEASE}")
    (root / DEBIAN / "libnvidia-cfg.so.1").symlink_to("gone")
    smi = write(root / "bin/nvidia-smi", mode=0o755)
    firmware = write(root / f"lib/firmware/nvidia/{RELEASE}/gsp_ga10x.bin").parent
    assert libraries() == {
        **dict.fromkeys(("libcuda.so", "libcuda.so.1"), cuda),
        "libnvidia-ml.so.1": nvml,
        **{path.name: path for path in (cuda, nvvm, nvml, gpucomp, smi, firmware)},
    }


def test_a_stub_a_compat_driver_and_a_32_bit_one_are_never_taken(root, monkeypatch):
    stub = write(root / "cuda/lib64/stubs/libcuda.so")
    compat = write(root / f"cuda/compat/libcuda.so.{RELEASE}")
    write(root / f"usr/lib/libcuda.so.{RELEASE}", b"\x7fELF\x01")
    (root / "usr/lib/libcuda.so.1").symlink_to(stub)
    real = root / f"driver/libcuda.so.{RELEASE}"
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{stub.parent}:{compat.parent}:{real.parent}")
    with pytest.raises(UnavailableError, match="is not installed"):
        find_driver_files()
    write(real)
    assert set(libraries().values()) == {real}


@pytest.mark.skipif(sys.platform != "linux", reason="needs ldconfig")
def test_the_loaders_cache_finds_a_driver_in_an_unusual_place(root):
    cuda = compile_library(root / f"opt/driver/libcuda.so.{RELEASE}", "")
    (root / "etc").mkdir()
    cache = ["-X", "-i", "-f", os.devnull, "-C", root / "etc/ld.so.cache", cuda.parent]
    subprocess.run(["/sbin/ldconfig", *cache], check=True, capture_output=True)
    assert libraries()["libcuda.so.1"] == cuda


def test_libraries_of_another_release_are_a_mismatch(root):
    write(root / "usr/lib64/libcuda.so.590.44.01")
    with pytest.raises(UnavailableError, match=rf"version mismatch.*{RELEASE}.*590\.44\.01"):
        find_driver_files()


@pytest.mark.parametrize(("bus", "cards"), [("0000:1a:00.0", "1"), ("", "01")])
def test_a_gpus_node_goes_by_its_minor_number(root, bus, cards):
    write(root / f"usr/lib64/libcuda.so.{RELEASE}")
    write(root / "dev/nvidia-caps/nvidia-cap1", mode=0o400)
    write(root / "dev/nvidia-caps/nvidia-cap12", mode=0o444)
    found = find_driver_files([GpuDevice("0", ReportedGpu("Tesla T4", "7.5"), bus=bus)]).devices
    expected = ["nvidiactl", "nvidia-uvm", "nvidia-caps/nvidia-cap12"]
    assert set(found) == {f"/dev/{name}" for name in expected + [f"nvidia{n}" for n in cards]}


def test_the_memory_device_is_made_if_cuda_has_not_run_since_the_boot(root):
    write(root / f"usr/lib64/libcuda.so.{RELEASE}")
    (root / "dev/nvidia-uvm").unlink()
    with pytest.raises(UnavailableError, match="no /dev/nvidia-uvm: `sudo nvidia-modprobe"):
        find_driver_files()
    write(root / "bin/nvidia-modprobe", f"#!/bin/sh\n: >{root}/dev/nvidia-uvm\n".encode(), 0o755)
    assert "/dev/nvidia-uvm" in find_driver_files().devices


def test_a_group_is_needed_only_where_the_devices_are_closed_to_others(root):
    (root / "dev/nvidia2").symlink_to(os.devnull)
    assert device_groups() == ()
    try:
        os.mknod(root / "dev/nvidia3", stat.S_IFCHR | 0o660, os.stat(os.devnull).st_rdev)
    except PermissionError:
        pytest.skip("needs root")
    os.chown(root / "dev/nvidia3", 0, 44)
    assert device_groups() == (44,)


def test_wsl_without_nvidias_driver_in_windows(root):
    write(root / "dev/dxg")
    write(root / f"usr/lib64/libcuda.so.{RELEASE}")
    with pytest.raises(UnavailableError, match="in Windows"):
        find_driver_files()

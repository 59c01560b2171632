"""Wheels that describe themselves as the frameworks' do, and a small matrix to add them to."""

import struct

TORCH_ROW = """\
[[builds]]
version = "{version}"
released = {released}
package = "torch"
variant = "cu128"
cuda = ["12.8", "12.8"]
cudnn = "9.10.2.21"
python = ["3.11", "3.12"]
kernels = "sm_75 sm_90 compute_90"
companions = {{ torchvision = {vision} }}
source = "wheel"
"""

BUILDS = {
    "torch": TORCH_ROW.format(version="2.1.0", released="2025-03-01", vision='["0.2.0"]')
    + "\n# The first of its kind.\n"
    + TORCH_ROW.format(version="2.0.0", released="2025-01-01", vision='["0.1.0"]'),
    "tensorflow": 'package = "tensorflow"\nextra = "and-cuda"\n',
    "jax": 'package = "jax"\nextra = "cuda12"\nmin_capability = "5.2"\n',
    "onnxruntime": 'package = "onnxruntime-gpu"\n',
    "cupy": 'package = "cupy-cuda12x"\n',
}
_ROW = """\
[[builds]]
version = "1.0.0"
released = 2025-01-01
cuda = ["12.5", "12.8"]
python = ["3.11", "3.12"]
kernels = "sm_70 compute_90"
source = "wheel"
"""
_HEAD = """\
# A comment that must stay.
schema = 1
name = "{name}"
module = "{name}"
essential = []
refreshable = true
refresh_companions = {companions}

[workloads]
mandatory = ["matmul"]

"""


def write_matrix(folder):
    (folder / "frameworks").mkdir(parents=True)
    for name, text in BUILDS.items():
        rows = text if name == "torch" else _ROW + text
        head = _HEAD.format(name=name, companions="true" if name == "torch" else "false")
        (folder / f"frameworks/{name}.toml").write_text(head + rows)
    toolkits = "".join(f"{cuda},570,true,x\n" for cuda in ("12.5", "12.8", "12.9", "13.0"))
    (folder / "cuda.csv").write_text("cuda,linux,wheels,source\n" + toolkits)
    pythons = "".join(f"3.{minor},2024-01-01,x\n" for minor in (11, 12, 13))
    (folder / "python.csv").write_text("python,released,source\n" + pythons)
    (folder / "cudnn.csv").write_text(
        "cudnn,cuda,min_capability,wheel,conda,source\n"
        "9.10.2.21,12,5.0,2025-01-01,false,x\n"
        "9.20.0.1,12,7.0,2025-06-01,false,x\n"
    )
    return folder


def native(*minors):
    return [f"cp3{minor}-cp3{minor}-manylinux_2_28_x86_64" for minor in minors]


def library(*kernels):
    """Some code, and then a fat binary with an entry for each target."""
    entries = b""
    for name in kernels:
        kind, _, number = name.partition("_")
        flags = {"a": 0x100000, "f": 0x200000}.get(number[-1], 0)
        fields = ({"compute": 1, "sm": 2}[kind], 64, 8, int(number.rstrip("af")), flags)
        entries += struct.pack("<H2xIQ12xI8xQ", *fields).ljust(64 + 8, b"\0")
    return bytes(100_000) + struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entries)) + entries


def add_torch(index, version, cuda="12.8", members=None, **details):
    flags = "arch=compute_75,code=sm_75;arch=compute_90,code=sm_90;arch=compute_90,code=compute_90"
    local = f"cu{cuda.replace('.', '')}" if cuda else "cpu"
    described = {
        "torch/version.py": f"__version__ = '{version}+{local}'\ncuda: Optional[str] = {cuda!r}\n",
        "torch/include/ATen/cuda/CUDAConfig.h": f'#define NVCC_FLAGS_EXTRA "{flags}"\n',
    }
    requires = [
        'nvidia-cudnn-cu12==9.10.2.21; platform_system == "Linux"',
        'nvidia-cudnn-cu12==9.1.0.70; platform_system == "Windows"',
    ]
    details = {"tags": native(11, 12), "requires": requires} | details
    index.add("torch", version, members=described | (members or {}), **details)


def add_vision(index, version, torch, variant="cu128", extension=""):
    members = {
        "torchvision/version.py": f"__version__ = '{version}+{variant}'\n",
        "torchvision/extension.py": extension,
    }
    index.add("torchvision", version, requires=[f"torch{torch}"], members=members)


def nvidia(extra, runtime=">=12.5.82,<13.0", cudnn=">=9.3.0.75,<10.0"):
    return [
        f'nvidia-cuda-runtime-cu12{runtime}; extra == "{extra}"',
        f'nvidia-cudnn-cu12{cudnn}; extra == "{extra}"',
    ]

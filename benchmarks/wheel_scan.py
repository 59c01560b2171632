"""Judge the most-used CUDA packages from their wheels, as the lock step does, and count the cost.

    python benchmarks/wheel_scan.py [--gpu A100] [--driver 580] [--thorough] [NAME[==VERSION] ...]

Each package's newest release is read with an empty cache, and judged for each GPU. The script
prints the bytes and seconds that each wheel took, and exits 1 if any is refused or unreadable.
With --thorough all the kernels are read, as the audit reads them.
"""

import argparse
import os
import re
import sys
import tempfile
import time

from envbuild.indexes.python_index import IndexFile, PackageIndexes
from envbuild.indexes.settings import Sources
from envbuild.locking.wheel_scan.scanner import scan_wheel
from envbuild.locking.wheel_scan.wheel_fit import judge_wheel
from envbuild.matrix.tables import load_matrix
from envbuild.model.target import Target

# Thirty packages that contain CUDA kernels or compile them, and that have a wheel for Linux. They
# were picked from the top of a ranking of the default index by downloads, going by their names and
# summaries, so the choice is model-labelled. Parts of CUDA itself are left out.
MOST_USED = """
    sglang torch triton xgboost torchvision torchaudio ctranslate2 bitsandbytes vllm catboost
    flashinfer-python flashinfer-cubin nvidia-cutlass-dsl-libs-base torchcodec torchao
    onnxruntime-gpu nvidia-cudnn-frontend xformers cupy-cuda12x jax-cuda12-pjrt jax-cuda12-plugin
    cuda-tile tilelang warp-lang open3d liger-kernel fla-core numba-cuda nixl-cu12
    sgl-kernel
"""
_LINUX = re.compile(r"any|(many)?linux.*_x86_64")


def find_wheel(indexes: PackageIndexes, name: str, version: str) -> IndexFile:
    """Return a release's wheel for Linux, or the newest release's if ``version`` is empty."""
    wheels = []
    for file in indexes.list_files(name):
        is_wanted = str(file.version) == version if version else not file.version.is_prerelease
        if is_wanted and any(_LINUX.fullmatch(tag.platform) for tag in file.tags):
            wheels.append(file)
    if not wheels:
        sys.exit(f"{name} has no such wheel for Linux.")
    return max(wheels, key=lambda file: (file.version, "-cp312-" in file.name, file.size or 0))


def main() -> int:
    """Run the benchmark, and return its exit code."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("packages", nargs="*", default=MOST_USED.split())
    parser.add_argument("--gpu", action="append")
    parser.add_argument("--driver")
    parser.add_argument("--thorough", action="store_true")
    options = parser.parse_args()
    matrix = load_matrix()
    machines = Target.parse(options.gpu or ["A100", "H100"], options.driver).machines
    indexes = PackageIndexes(Sources.discover())

    alarms = 0
    print("| Wheel | Size, MB | Read, MB | Seconds | CPU seconds | GPU binaries | Verdict |")
    print("|---|--:|--:|--:|--:|--:|---|")
    for package in options.packages:
        name, _, version = package.partition("==")
        file = find_wheel(indexes, name, version)
        received, start, cpu = indexes.http.bytes_received, time.monotonic(), time.process_time()
        scan_wheel(file, indexes, thorough=options.thorough)
        scan, verdict = judge_wheel(name, file, machines, None, indexes, matrix)
        problems = [problem.message for problem in verdict.problems]
        problems += [scan.error] if scan.error else []
        alarms += bool(problems)
        cells = [
            f"{name} {file.version}",
            f"{(file.size or 0) / 1e6:.1f}",
            f"{(indexes.http.bytes_received - received) / 1e6:.1f}",
            f"{time.monotonic() - start:.1f}",
            f"{time.process_time() - cpu:.1f}",
            f"{len(scan.binaries)}{'' if scan.is_complete else ', partly read'}",
            f"refused: {problems[0]}" if problems else " ".join(["runs.", *verdict.warnings]),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    print(f"\n{alarms} of {len(options.packages)} packages were refused or unreadable.")
    return 1 if alarms else 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ["ENVBUILD_HOME"] = home
        sys.exit(main())

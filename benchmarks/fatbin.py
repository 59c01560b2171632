"""Compare envbuild's fat-binary reader with cuobjdump, on one library.

    python benchmarks/fatbin.py PATH/libtorch_cuda.so [--cuobjdump PATH] [--runs 3]

Both are timed as whole processes, alternately, with the library in the page cache. It exits 1
unless the architectures match, the reader is 20 times faster, and it uses under 200 MB of memory.
"""

import argparse
import json
import re
import shutil
import statistics
import subprocess
import sys
import time

MIN_SPEED_UP = 20
MAX_MEMORY = 200e6

# The kernel enforces the bound on private memory for the whole run: RLIMIT_DATA counts private
# writable mappings, and not the library's own pages, which are shared with the page cache.
READER_SCRIPT = f"""
import json, re, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, ({int(MAX_MEMORY)}, {int(MAX_MEMORY)}))
from envbuild.workloads.probes import elf, fatbin_reader
with elf.open_elf(sys.argv[1]) as library:
    targets = fatbin_reader.read_gpu_targets(library)["targets"]
    private = re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(json.dumps([targets, 1024 * int(private)]))
"""


def time_command(*command: str) -> tuple[float, str]:
    """Run a command, and return its duration in seconds and its output."""
    start = time.perf_counter()
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return time.perf_counter() - start, output


def parse_cuobjdump_targets(output: str) -> set[str]:
    """Return the targets, such as sm_80 and compute_90, in cuobjdump's listing."""
    targets = set()
    for number, kind in re.findall(r"(?m)\.sm_(\d+[af]?)\.(cubin|ptx)$", output):
        targets.add(f"sm_{number}" if kind == "cubin" else f"compute_{number}")
    return targets


def main() -> int:
    parser = argparse.ArgumentParser(description="Time the fat-binary reader beside cuobjdump.")
    parser.add_argument("library")
    parser.add_argument("--cuobjdump", default=shutil.which("cuobjdump"))
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    if not options.cuobjdump or options.runs < 1:
        parser.error("this needs cuobjdump (conda-forge's cuda-cuobjdump) and at least one run")
    cuobjdump = (options.cuobjdump, "--list-elf", "--list-ptx", options.library)
    reader_times = []
    cuobjdump_times = []
    for _ in range(options.runs + 1):
        seconds, cuobjdump_output = time_command(*cuobjdump)
        cuobjdump_times.append(seconds)
        seconds, reader_output = time_command(sys.executable, "-c", READER_SCRIPT, options.library)
        reader_times.append(seconds)
    # The first run fills the page cache, and is not counted.
    reader_time = statistics.median(reader_times[1:])
    cuobjdump_time = statistics.median(cuobjdump_times[1:])
    speed_up = cuobjdump_time / reader_time

    reader_targets, memory = json.loads(reader_output)
    cuobjdump_targets = sorted(parse_cuobjdump_targets(cuobjdump_output))
    # cuobjdump does not show the suffix f.
    comparable_targets = {name.removesuffix("f") for name in reader_targets}
    same = comparable_targets == {name.removesuffix("f") for name in cuobjdump_targets}
    print(f"reader     {reader_time:7.3f} s  {' '.join(reader_targets)}")
    print(f"cuobjdump  {cuobjdump_time:7.3f} s  {' '.join(cuobjdump_targets)}")
    print(f"{'The same' if same else 'DIFFERENT'} architectures, {speed_up:.0f} times faster,")
    print(f"with {memory / 1e6:.0f} MB of private memory at the end, under a limit of 200 MB.")
    return 0 if same and speed_up >= MIN_SPEED_UP else 1


if __name__ == "__main__":
    sys.exit(main())

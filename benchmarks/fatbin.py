"""The fat-binary reader beside cuobjdump, on one library.

    python benchmarks/fatbin.py PATH/libtorch_cuda.so [--cuobjdump PATH] [--runs 3]

Both are timed as whole processes, in turns, with the library in the page cache. Exits 1 unless the
architectures are the same, the reader is 20 times faster, and its private memory is under 200 MB.
"""

import argparse
import json
import re
import shutil
import statistics
import subprocess
import sys
import time

SPEED_UP, MEMORY = 20, 200e6

# The kernel enforces the bound on private memory for the whole run: RLIMIT_DATA counts private
# writable mappings, and not the library's own pages, which are shared with the page cache.
READER = f"""
import json, re, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, ({int(MEMORY)}, {int(MEMORY)}))
from envbuild.workloads import elf, fatbin
with elf.opened(sys.argv[1]) as library:
    targets = fatbin.read(library)["targets"]
    private = re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(json.dumps([targets, 1024 * int(private)]))
"""


def timed(*command: str) -> tuple[float, str]:
    start = time.perf_counter()
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return time.perf_counter() - start, output


def listed(output: str) -> set[str]:
    """The targets in cuobjdump's listing."""
    found = re.findall(r"(?m)\.sm_(\d+[af]?)\.(cubin|ptx)$", output)
    return {f"{'sm' if kind == 'cubin' else 'compute'}_{number}" for number, kind in found}


def main() -> int:
    parser = argparse.ArgumentParser(description="Time the fat-binary reader beside cuobjdump.")
    parser.add_argument("library")
    parser.add_argument("--cuobjdump", default=shutil.which("cuobjdump"))
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    if not options.cuobjdump or options.runs < 1:
        parser.error("it takes cuobjdump (conda-forge's cuda-cuobjdump) and at least one run")
    ours, theirs = [], []
    # The first turn fills the page cache, and is not counted.
    for _ in range(options.runs + 1):
        theirs.append(timed(options.cuobjdump, "--list-elf", "--list-ptx", options.library))
        ours.append(timed(sys.executable, "-c", READER, options.library))
    reader, peer = (statistics.median(t for t, _ in runs[1:]) for runs in (ours, theirs))
    targets, private = json.loads(ours[-1][1])
    # cuobjdump does not show the suffix f.
    same = {name.removesuffix("f") for name in targets} == {
        name.removesuffix("f") for name in listed(theirs[-1][1])
    }
    print(f"reader     {reader:7.3f} s  {' '.join(targets)}")
    print(f"cuobjdump  {peer:7.3f} s  {' '.join(sorted(listed(theirs[-1][1])))}")
    print(f"{'The same' if same else 'OTHER'} architectures, {peer / reader:.0f} times faster,")
    print(f"with {private / 1e6:.0f} MB of private memory at the end, under a limit of 200 MB.")
    return int(not (same and peer / reader >= SPEED_UP))


if __name__ == "__main__":
    sys.exit(main())

"""Time ``certify --dry-run`` on 1,000 and 10,000 cells, and ``resolve`` on one stack.

    python benchmarks/plan.py [--runs 5]

The commands run in turn, each as a whole process. The exit code is 1 unless 1,000 cells take
under 2 s, and 10,000 cells take at most 12 times as long.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MAX_SECONDS = 2
MAX_GROWTH = 12

TORCH = [f"2.{minor}" for minor in range(1, 11)]
PYTHONS = [f"3.{minor}" for minor in range(9, 14)]
CUDAS = ["11.8", "12.1", "12.6", "12.8"]
GPUS = ["T4", "H100", "GTX 1080 Ti", "RTX 5090", "A100"]
DRIVERS = ["580", "470", "510", "525", "535", "550", "560", "565", "570", "575"]


def format_project_file(drivers: list[str]) -> str:
    """Return a project file in which all cells differ, so that no cached verdict saves work."""
    text = f"[matrix]\ntorch = {TORCH}\npython = {PYTHONS}\ncuda = {CUDAS}\n"
    for gpu in GPUS:
        for driver in drivers:
            text += f"[[targets]]\ngpu = '{gpu}'\ndriver = {driver}\n"
    return text


def time_command(*arguments: str) -> tuple[float, int]:
    """Run envbuild, and return the seconds that it took and the number of cells it printed."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "envbuild", *arguments, "--json"]
    output = subprocess.run(command, capture_output=True, check=True).stdout
    return time.perf_counter() - start, len(json.loads(output).get("cells", [None]))


def main() -> int:
    """Print the median times, and return the exit code."""
    parser = argparse.ArgumentParser(description="Time certify --dry-run.")
    parser.add_argument("--runs", type=int, default=5)
    runs = max(parser.parse_args().runs, 1)
    with tempfile.TemporaryDirectory() as folder:
        commands = [("resolve", "torch", "--gpu", "T4")]
        for count in (1, 10):
            path = Path(folder, f"{count}.toml")
            path.write_text(format_project_file(DRIVERS[:count]))
            commands.append(("certify", str(path), "--dry-run"))
        # The first round fills the file caches, so its times are not used.
        counts = [time_command(*command)[1] for command in commands]
        times: dict[tuple[str, ...], list[float]] = {command: [] for command in commands}
        for _ in range(runs):
            for command in commands:
                seconds, _ = time_command(*command)
                times[command].append(seconds)
    one, small, large = map(statistics.median, times.values())
    print(f"resolve, 1 stack       {one:6.2f} s")
    print(f"dry run, {counts[1]:6,} cells  {small:6.2f} s  {small / one:.1f} times one resolve")
    print(f"dry run, {counts[2]:6,} cells  {large:6.2f} s  {large / small:.1f} times the smaller")
    is_fast_enough = small < MAX_SECONDS and large <= MAX_GROWTH * small
    return 0 if counts == [1, 1000, 10000] and is_fast_enough else 1


if __name__ == "__main__":
    sys.exit(main())

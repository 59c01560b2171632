"""Time ``envbuild diagnose`` on long logs with one error, against ``grep`` with the same phrases.

    python benchmarks/diagnose.py [--runs 3]

Both are single-threaded, so they are timed in turns, as whole processes, by processor time. The
exit code is 1 unless every log gets the right cause in under 200 MB, a training log of 100 MB takes
under 5 s, and four times the text takes at most five times as long.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

MAX_SECONDS = 5
MAX_MEGABYTES = 200
MAX_GROWTH = 5
LOG_MEGABYTES = (25, 50, 100)

ERROR = "RuntimeError: CUDA error: an illegal memory access was encountered"
HARMLESS_WARNING = (
    "W bfc_allocator.cc:290] Allocator ran out of memory trying to allocate 1GiB. The caller "
    "indicates that this is not a failure.\n"
)
# This runs in a child process, since a child's peak memory would include what its parent imported.
PRINT_PHRASES = """
from envbuild.diagnosis.logs.signatures import load_signatures
for signature in load_signatures():
    for phrase in signature.expanded_phrases:
        print(max(phrase.text.decode().replace("...", "*").split("*"), key=len).strip())
"""


class Measurement(NamedTuple):
    """The processor time and the peak memory of a process."""

    seconds: float
    megabytes: float


def training_step(number: int) -> str:
    """Return one line of a typical training log."""
    loss = random.random()
    rate = random.uniform(900, 999)
    return (
        f"2026-03-01 10:{number // 60 % 60:02}:{number % 60:02} INFO [rank{number % 8}] epoch 3 "
        f"step {number} loss={loss:.5f} lr=3.0e-04 {rate:.1f} samples/s cuda memory 71.2 GiB\n"
    )


LOG_KINDS: dict[str, Callable[[int], str]] = {
    "training log": training_step,
    "one endless line": lambda number: training_step(number).replace("\n", " "),
    "with warnings throughout": lambda number: (
        training_step(number) if number % 100 else HARMLESS_WARNING
    ),
    "one line of near misses": lambda _: "cuInit libcu undefined nvidia-container-cli Python 3 > ",
}


def write_log(path: Path, make_line: Callable[[int], str], megabytes: int) -> None:
    """Write a log of about this size, with the error in the middle."""
    line_ending = make_line(1)[-1]
    with path.open("w") as file:
        for after_half in (ERROR + line_ending, ""):
            end_of_half = file.tell() + megabytes * 500_000
            number = 0
            while file.tell() < end_of_half:
                file.write("".join(map(make_line, range(number, number + 1000))))
                number += 1000
            file.write(after_half)


def run_measured(*command: str) -> tuple[Measurement, bytes]:
    """Run a command, and return what it used and what it printed."""
    child = subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"LC_ALL": "C"})
    output = child.stdout.read() if child.stdout else b""
    _, _, usage = os.wait4(child.pid, 0)
    return Measurement(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024), output


def summarize_runs(runs: list[Measurement]) -> Measurement:
    """Return the median time and the highest memory."""
    return Measurement(
        statistics.median(run.seconds for run in runs), max(run.megabytes for run in runs)
    )


def compare_with_grep(log: Path, phrases: Path, runs: int) -> tuple[Measurement, Measurement, bool]:
    """Return the measurements of diagnose and of grep, and whether the cause was always right."""
    diagnose_runs = []
    grep_runs = []
    is_right = True
    for _ in range(runs):
        measurement, output = run_measured(
            sys.executable, "-m", "envbuild", "diagnose", str(log), "--json"
        )
        diagnose_runs.append(measurement)
        is_right &= json.loads(output)["cause"] == "illegal-memory-access"
        measurement, _ = run_measured("grep", "-ciFf", str(phrases), str(log))
        grep_runs.append(measurement)
    return summarize_runs(diagnose_runs), summarize_runs(grep_runs), is_right


def main() -> int:
    """Print one line for each kind and size of log, and return the exit code."""
    parser = argparse.ArgumentParser(description="Time diagnose.")
    parser.add_argument("--runs", type=int, default=3)
    runs = max(parser.parse_args().runs, 1)
    passed = True
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        phrases = Path(folder, "phrases")
        phrases.write_bytes(subprocess.check_output([sys.executable, "-c", PRINT_PHRASES]))
        for kind, make_line in LOG_KINDS.items():
            times = []
            for size in LOG_MEGABYTES:
                write_log(log, make_line, size)
                ours, grep, is_right = compare_with_grep(log, phrases, runs)
                print(
                    f"{kind:25}{size:4} MB {ours.seconds:6.2f} s {ours.megabytes:4.0f} MB   "
                    f"grep {grep.seconds:5.2f} s {grep.megabytes:4.0f} MB   "
                    f"{ours.seconds / grep.seconds:4.1f} times grep"
                )
                times.append(ours.seconds)
                passed &= is_right and ours.megabytes < MAX_MEGABYTES
            passed &= times[-1] <= MAX_GROWTH * times[0]
            if make_line is training_step:
                passed &= times[-1] < MAX_SECONDS
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())

"""Time a refusal with its remedy, against a lock of the same file for a GPU that it serves.

    python benchmarks/refusal_speed.py CASES [NAME ...]

Each folder in CASES has a dependency file, and an expect.json with the keys ``file``, ``gpu`` and
``driver``. Each run starts with empty caches. Exits 1 if a refusal takes over five times as long.
"""

import argparse
import json
import sys
from pathlib import Path

from lock_speed import time_envbuild

# The first of these that a file cannot serve is used: the newest kind of GPU, or an old one.
OTHER_TARGETS = [("RTX 5090", "580"), ("K80", "470")]
MAX_RATIO = 5


def compare_times(case: Path) -> bool:
    """Print a case's row, and return whether its refusal is within the limit."""
    expected = json.loads((case / "expect.json").read_text())
    file = ["-r", str(case.resolve() / expected["file"])]
    locked = time_envbuild([*file, "--gpu", expected["gpu"], "--driver", expected["driver"]])
    for gpu, driver in OTHER_TARGETS:
        refused = time_envbuild([*file, "--gpu", gpu, "--driver", driver], may_refuse=True)
        answer = json.loads(refused.output)
        if "remedy" not in answer:
            continue
        has_remedy = bool(answer["remedy"] and answer["remedy"]["locks"])
        ratio = refused.seconds / locked.seconds
        print(
            f"| {case.name} | {gpu} | {refused.seconds:.1f} s | {locked.seconds:.1f} s "
            f"| {ratio:.1f} | {'yes' if has_remedy else 'no'} |",
            flush=True,
        )
        return ratio <= MAX_RATIO
    print(f"| {case.name} | It serves every GPU that was tried | | | | |", flush=True)
    return True


def main() -> int:
    """Time each case, and return the exit status."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", type=Path)
    parser.add_argument("names", nargs="*", help="the cases to time; by default, all")
    arguments = parser.parse_args()
    names = arguments.names or sorted(p.parent.name for p in arguments.cases.glob("*/expect.json"))
    print("| File | Refused for | Refusal | Lock | Ratio | Remedy locks |\n" + "|---" * 6 + "|")
    results = [compare_times(arguments.cases / name) for name in names]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())

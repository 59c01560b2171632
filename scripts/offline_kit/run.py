"""Test envbuild on this machine's GPU, with no network, and write one report.

Exit codes: 0 every test passed, or this machine forbids it; 1 a test failed; 2 bad input;
3 nothing failed, but a test was not run, as on a machine with no GPU.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import venv
from contextlib import suppress
from pathlib import Path

import machine
import report

KIT = Path(__file__).resolve().parent
STEPS = {
    "test_1_frameworks.py": "1. doctor, and every framework on the GPU",
    "test_2_kernels.py": "2. The audit's predictions against what happens",
    "test_3_pass_through.py": "3. Pass-through into an image of this machine's files",
    "test_4_fallback.py": "4. A planted fall-back to the CPU",
}
# How long the tests get to stop their commands and clean up, once their time is up.
GRACE_SECONDS = 20


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--report",
        type=Path,
        default=Path("envbuild-kit-report.md"),
        metavar="FILE",
        help="the report to write (default: %(default)s)",
    )
    parser.add_argument(
        "--python-path",
        default=sys.executable,
        metavar="PATH",
        help="the Python that has the frameworks (default: the one that runs this)",
    )
    parser.add_argument(
        "--step",
        type=int,
        action="append",
        choices=range(1, len(STEPS) + 1),
        help="run only this step; repeatable",
    )
    parser.add_argument(
        "--time-limit",
        type=int,
        default=400,
        metavar="SECONDS",
        help="when to stop the tests and write the report (default: %(default)s)",
    )
    parser.add_argument(
        "--scratch",
        type=Path,
        metavar="FOLDER",
        help="a folder on a local disk for temporary files (default: found automatically)",
    )
    arguments = parser.parse_args()
    python = shutil.which(arguments.python_path)
    if python is None:
        parser.error(f"there is no Python at {arguments.python_path}")
    arguments.python_path = os.path.abspath(python)
    # Find this out now, and not after the GPU's time is spent.
    for folder in (arguments.report.parent, arguments.scratch):
        if folder and not (folder.is_dir() and os.access(folder, os.W_OK)):
            parser.error(f"{folder} is not a folder that you can write to")
    if arguments.report.is_dir():
        parser.error(f"{arguments.report} is a folder: name the report's file")
    return arguments


def install_kit(scratch, manifest):
    """Copy the kit to where any user can run it, and return that folder."""
    kit = scratch / "kit"
    for name in ("site", "engine", "tests"):
        shutil.copytree(KIT / name, kit / name, copy_function=shutil.copyfile)
    shutil.copyfile(KIT / "pytest.ini", kit / "pytest.ini")
    for path in kit.rglob("*"):
        path.chmod(0o755)
    # A virtual environment keeps the kit's packages from the frameworks', as PYTHONPATH would not.
    venv.create(kit / "venv", symlinks=True)
    [packages] = kit.glob("venv/lib/python*/site-packages")
    (packages / "kit.pth").write_text(f"import sys; sys.path.insert(0, {str(kit / 'site')!r})\n")

    # runc runs a copy of itself, so conda gives it an absolute path to its libraries.
    runc = kit / "engine/bin/runc"
    old_path = re.escape(os.fsencode(manifest["runc_library_folder"])) + b"[^\0]*"
    new_path = os.fsencode(kit / "engine/lib")

    def replace_path(match):
        if len(new_path) > len(match[0]):
            raise OSError(f"The path {scratch} is too long. Give a shorter one with --scratch.")
        return new_path.ljust(len(match[0]), b"\0")

    runc.write_bytes(re.sub(old_path, replace_path, runc.read_bytes()))
    return kit


class Step:
    """One file of tests, in a pytest process of its own."""

    def __init__(self, file, scratch):
        self.file = file
        self.records = scratch / f"{file}.jsonl"
        self.log = scratch / f"{file}.log"
        self.process = None

    def start(self, kit, env):
        command = [kit / "venv/bin/python", "-m", "pytest", "-m", "gpu", f"tests/gpu/{self.file}"]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, "-v", "--tb=short", "--color=no", "-p", "no:cacheprovider"],
                cwd=kit,
                env=env | {"ENVBUILD_TESTS_RECORDS": str(self.records)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def wait(self, deadline):
        if self.process:
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(max(deadline - time.time(), 0))

    def send_signal(self, number):
        if self.process:
            self.process.send_signal(number)

    def read_result(self):
        text = self.records.read_text() if self.records.exists() else ""
        # A step that is still running may have written half of its last line.
        records = [json.loads(line) for line in text.split("\n")[:-1]]
        log = self.log.read_text(errors="replace") if self.process else "It was not started."
        code = self.process.poll() if self.process else None
        return report.StepResult(STEPS[self.file], records, code, log)


def run_steps(steps, kit, env, deadline, write_report):
    """Run the steps side by side if the GPU allows that, and stop them at the deadline."""
    one_at_a_time = machine.has_exclusive_gpu()
    try:
        for step in steps:
            step.start(kit, env)
            if one_at_a_time:
                step.wait(deadline + GRACE_SECONDS)
        for step in steps:
            step.wait(deadline + GRACE_SECONDS)
            # In case this process is killed before the end.
            write_report()
    finally:
        for number in (signal.SIGINT, signal.SIGKILL):
            for step in steps:
                step.send_signal(number)
            end = time.time() + GRACE_SECONDS / 2
            for step in steps:
                step.wait(end)


def make_environment(kit, scratch, python, deadline):
    ignored = ("ENVBUILD_", "PYTEST_", "PYTHONDONTWRITEBYTECODE")
    env = {name: value for name, value in os.environ.items() if not name.startswith(ignored)}
    return env | {
        "ENVBUILD_TESTS_PYTHON": python,
        "ENVBUILD_TESTS_ENGINE": str(kit / "engine"),
        "ENVBUILD_TESTS_DEADLINE": str(deadline),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "TMPDIR": str(scratch),
    }


def main():
    started = time.time()
    arguments = parse_arguments()
    manifest = json.loads((KIT / "kit.json").read_text())
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    if version != manifest["python"]:
        print(
            f"This kit needs Python {manifest['python']}, and this is {version}. Run it with that "
            f"Python, or write another kit with `scripts/offline-kit --python {version}`.",
            file=sys.stderr,
        )
        return 3
    # A batch system ends a job with SIGTERM, and the report must still be written.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    os.umask(0o022)
    parent = arguments.scratch or machine.choose_scratch_folder()
    scratch = Path(tempfile.mkdtemp(prefix="ek-", dir=parent)).resolve()
    scratch.chmod(0o755)
    numbers = arguments.step or range(1, len(STEPS) + 1)
    steps = [Step(file, scratch) for number, file in enumerate(STEPS, 1) if number in numbers]
    facts = {"The kit": json.dumps(manifest, indent=2)}

    def write_report():
        results = [step.read_result() for step in steps]
        text = report.format_report(results, facts, time.time() - started)
        arguments.report.write_text(text, "utf-8", "backslashreplace")
        return results

    print(f"Testing, for about {arguments.time_limit} s at most.", flush=True)
    try:
        kit = install_kit(scratch, manifest)
        facts |= machine.describe_machine(arguments.python_path, kit, scratch)
        deadline = started + arguments.time_limit
        env = make_environment(kit, scratch, arguments.python_path, deadline)
        run_steps(steps, kit, env, deadline, write_report)
    except (KeyboardInterrupt, OSError) as error:
        facts["Why the kit stopped"] = str(error) or "It was interrupted."
        print(facts["Why the kit stopped"], file=sys.stderr)
    finally:
        results = write_report()
        print(report.format_summary(results))
        print(f"The report is {arguments.report}.", flush=True)
        machine.remove_scratch_folder(scratch)
    return report.choose_exit_code(results)


if __name__ == "__main__":
    sys.exit(main())

import json
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from envbuild.workloads import isolation

# In a process of its own, since pytest's has threads and handlers that a fork would inherit.
SCRIPT = """
import json, os, resource, sys, time
from isolation import Skip, run_isolated
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
def job():
    {body}
print(json.dumps(run_isolated(job, {limit})))
"""
FOLDER = Path(isolation.__file__).parent


def outcome(body, limit=60):
    command = [sys.executable, "-SBc", SCRIPT.format(body=body, limit=limit)]
    return json.loads(subprocess.check_output(command, cwd=FOLDER, input=b"typed"))


@pytest.mark.parametrize(
    "body",
    [
        "print('noise'); return {'answer': 42}",
        "sys.stdout.close(); return {'answer': 42}",
        "os.kill(os.getpid(), 19); return {'answer': 42}",
        "return {'answer': 42 + len(sys.stdin.read())}",
        "os.fork() and os.wait(); return {'answer': 42}",
    ],
)
def test_a_job_passes_with_its_facts_and_nothing_else(body):
    found = outcome(body)
    assert (found["status"], found["facts"], found["output"]) == ("passed", {"answer": 42}, "")


@pytest.mark.parametrize(
    ("body", "status", "detail"),
    [
        ("raise Skip('not here')", "skipped", "not here"),
        ("raise ValueError('two\\n=====\\nlines')", "failed", "ValueError: two lines"),
        ("raise OSError('bad \\udcff name')", "failed", "OSError: bad ? name"),
        ("sys.exit(0)", "failed", "SystemExit: 0"),
        ("os._exit(0)", "failed", "the process exited with code 0 before it had a result"),
        ("os.killpg(0, 21)", "failed", "the process stopped to wait for a terminal"),
        ("os.abort()", "failed", "the process crashed with SIGABRT"),
        ("os.kill(os.getpid(), 11)", "failed", "the process crashed with SIGSEGV"),
        (
            "os.kill(os.getpid(), 9)",
            "failed",
            "the process was killed, most likely for lack of memory",
        ),
    ],
)
def test_every_other_ending_is_a_result(body, status, detail):
    found = outcome(body)
    assert (found["status"], found["detail"]) == (status, detail)


def test_a_hang_fails():
    found = outcome("time.sleep(3600)", limit=0.05)
    assert (found["status"], found["detail"]) == ("failed", "no end after 0.05 s")


def test_a_failure_keeps_the_end_of_what_was_said():
    found = outcome("os.write(1, b'x' * 9000); raise ValueError('y' * 900 + 'end')")
    assert found["output"].endswith("end\n")
    assert found["detail"].endswith("end")
    assert (len(found["output"]), len(found["detail"])) == (3000, 417)


def test_a_flood_of_output_is_stored_nowhere():
    no_files = "resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))"
    found = outcome(f"{no_files}; [print('x' * 2**20) for _ in range(20)]; return {{}}")
    assert found["status"] == "passed"


def test_an_endless_flood_meets_the_time_limit():
    assert outcome("while True: print('x' * 999)", limit=0.1)["detail"] == "no end after 0.1 s"


def test_the_kernel_kills_the_job_first_when_memory_runs_out():
    found = outcome("return {'score': int(open('/proc/self/oom_score_adj').read())}")
    assert found["facts"] == {"score": 1000}


def test_peak_memory_is_the_jobs_in_bytes():
    peak = outcome("b'x' * int(2**26); return {}")["peak_memory"]
    assert outcome("return {}")["peak_memory"] < 2**26 < peak < 2**28


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_neither_a_job_nor_its_children_outlive_the_process_that_waits(ending):
    reader, writer = os.pipe()
    body = f"os.fork() or os.write({writer}, b'up'); time.sleep(120)"
    command = [sys.executable, "-SBc", SCRIPT.format(body=body, limit=120)]
    with subprocess.Popen(command, cwd=FOLDER, pass_fds=[writer]) as waiter:
        os.close(writer)
        assert os.read(reader, 2) == b"up"
        waiter.send_signal(ending)
    # The pipe ends once no process is left to hold it.
    assert select.select([reader], [], [], 60)[0]
    assert os.read(reader, 1) == b""
    os.close(reader)

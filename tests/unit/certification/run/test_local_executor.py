"""Jobs on one machine, with a fake engine. tests/integration/test_certify.py has a real one."""

import sys
from contextlib import nullcontext

import pytest

from envbuild.certification.plan.build_matrix import CellSettings
from envbuild.certification.run import job_process, local_executor, run_job
from envbuild.certification.run.build_job import BuildJob, JobIndexes, ResultEvent
from envbuild.certification.run.gpu_scheduling import GpuSlot
from envbuild.certification.run.job_process import ImageReadyEvent, JobAssignment
from envbuild.certification.run.local_executor import LocalExecutor, LocalExecutorOptions
from envbuild.engines.images import Image
from envbuild.image import disk_space
from envbuild.image.inventory import read_record
from envbuild.indexes.settings import Sources
from envbuild.matrix.tables import load_matrix
from envbuild.pipeline import Session
from tests.support.cells import A100, FAILED_CHECK, T4, cell, certificate

IMAGE = Image("app", "sha256:1234")
CELLS = (cell("planned", target=T4), cell("planned", target=A100))


class EmptyEngine:
    name = "docker"
    is_remote = False

    def images(self):
        return []

    def remove_leftover_containers(self, stopped):
        pass


def job_for(lock=None):
    return BuildJob(CELLS, CellSettings(image=None if lock else "app"), lock, (), "", JobIndexes())


def results_among(events):
    return [event.cell for event in events if isinstance(event, ResultEvent)]


def run_locally(job):
    session = Session(load_matrix(), Sources(), EmptyEngine())
    executor = LocalExecutor(session, LocalExecutorOptions(jobs=2, gpus="none", min_free=0))
    return results_among(executor.run_jobs([job]))


def test_a_child_process_that_finds_no_engine_gives_each_cell_the_error():
    results = run_locally(job_for())
    assert [(one.id, one.status) for one in results] == [(one.id, "error") for one in CELLS]
    assert "Docker does not answer" in results[0].reason


def test_a_crash_ends_only_the_current_cells_and_a_new_process_takes_the_rest(monkeypatch):
    program = """
import json, os
first = json.loads(input())["job"]["cells"][0]["id"]
print(json.dumps({"type": "StepEvent", "ids": [first], "text": "Verifying"}))
print("last words of", first, flush=True)
os.kill(os.getpid(), 9)
"""
    monkeypatch.setattr(job_process, "_CHILD_COMMAND", (sys.executable, "-c", program))
    results = run_locally(job_for())
    assert [one.log.splitlines()[0] for one in results] == [f"last words of {c.id}" for c in CELLS]
    assert all("ended by SIGKILL" in one.reason for one in results)


def test_an_image_may_be_removed_only_after_its_job(monkeypatch, sample_lock):
    def run_in_child_process(assignment, should_stop):
        yield ImageReadyEvent(IMAGE.id, is_new=True)
        assert read_record(IMAGE.id).certify == "held"
        yield from map(ResultEvent, assignment.job.cells)

    monkeypatch.setattr(local_executor, "run_in_child_process", run_in_child_process)
    # With no space and nothing to wait for, the build still starts.
    monkeypatch.setattr(disk_space, "measure_free_space", lambda *_: 0)
    monkeypatch.setattr(disk_space, "estimate_build_space", lambda *_, **__: 1)
    assert run_locally(job_for(sample_lock)) == list(CELLS)
    assert read_record(IMAGE.id).certify == "spare"


@pytest.mark.parametrize("has_t4", [False, True])
def test_only_a_cell_whose_gpu_is_here_is_verified_on_it(monkeypatch, sample_lock, has_t4):
    verified = []

    def verify(session, image, targets, options, checks):
        verified.append([target.machines[0] for target in targets])
        return [certificate(status="failed", checks=(FAILED_CHECK,) * 2)] * len(targets)

    monkeypatch.setattr(run_job, "find_engine", lambda *_, **__: nullcontext(EmptyEngine()))
    monkeypatch.setattr(Session, "build", lambda *_: IMAGE)
    monkeypatch.setattr(Session, "verify", verify)
    slots = (GpuSlot(T4, "0"),) if has_t4 else ()
    events = []
    run_job._JobRunner(
        JobAssignment(job_for(sample_lock), "docker", slots), events.append
    ).run_job()

    assert events[0] == ImageReadyEvent(IMAGE.id, is_new=True)
    assert verified == ([[A100], [T4]] if has_t4 else [[T4, A100]])
    results = results_among(events)
    assert {one.target: one.gpu for one in results} == {T4: T4 if has_t4 else None, A100: None}
    assert {one.reason for one in results} == {"unit tests: exit code 1 (and 1 more failed)"}

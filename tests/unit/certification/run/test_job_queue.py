import pytest
from msgspec import structs

from envbuild.certification.run.build_job import BuildJob, JobIndexes
from envbuild.certification.run.job_queue import EngineLayers, JobQueue
from envbuild.image.render_context import render
from envbuild.matrix.tables import load_matrix


@pytest.fixture
def locks(sample_lock):
    """Four that share their CUDA libraries. The first two also share NCCL, as do the others."""

    def changed(*layers):
        wheels = tuple(
            structs.replace(wheel, sha256="0" * 64) if wheel.layer in layers else wheel
            for wheel in sample_lock.wheels
        )
        return structs.replace(sample_lock, wheels=wheels)

    other = ("collectives",)
    return [changed(), changed("framework"), changed(*other), changed(*other, "framework")]


def queue_of(locks, emit=print):
    return JobQueue(
        [BuildJob((), None, lock, (), "", JobIndexes()) for lock in locks], emit, load_matrix()
    )


def test_a_job_that_must_wait_is_passed_over(locks):
    first = render(locks[0], matrix=load_matrix())
    layers = EngineLayers([first.layer_digests[:1]], [first])
    assert queue_of(locks[1:]).find_ready(layers).job.lock == locks[2]
    assert queue_of(locks[1:2]).find_ready(layers) is None
    assert (
        queue_of(locks[1:]).find_ready(EngineLayers([first.layer_digests], [])).job.lock == locks[1]
    )


def test_nothing_starts_beside_the_first_build_or_beside_the_same_image(locks):
    first = render(locks[0], matrix=load_matrix())
    assert queue_of(locks[1:]).find_ready(EngineLayers([], [first])) is None
    assert queue_of(locks[:1]).find_ready(EngineLayers([first.layer_digests], [first])) is None
    assert queue_of([None]).find_ready(EngineLayers([], [first])).job.lock is None


def test_a_wait_is_told_once(locks):
    told = []
    task = queue_of(locks, told.append).first
    for text in ("for layers", "for layers", "for disk"):
        task.report_status(text)
    assert [step.text for step in told] == ["for layers", "for disk"]

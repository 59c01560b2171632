import pytest
from msgspec import structs

from envbuild.certification.run.build_job import BuildJob, JobIndexes
from envbuild.certification.run.job_queue import Backlog, Layers
from envbuild.image.render_context import render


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


def backlog_of(locks, tell=print):
    return Backlog([BuildJob((), None, lock, (), "", JobIndexes()) for lock in locks], tell)


def test_an_order_that_must_wait_is_passed_over(locks):
    first = render(locks[0])
    layers = Layers([first.chain[:1]], [first])
    assert backlog_of(locks[1:]).ready(layers).order.lock == locks[2]
    assert backlog_of(locks[1:2]).ready(layers) is None
    assert backlog_of(locks[1:]).ready(Layers([first.chain], [])).order.lock == locks[1]


def test_nothing_starts_beside_the_first_build_or_beside_the_same_image(locks):
    first = render(locks[0])
    assert backlog_of(locks[1:]).ready(Layers([], [first])) is None
    assert backlog_of(locks[:1]).ready(Layers([first.chain], [first])) is None
    assert backlog_of([None]).ready(Layers([], [first])).order.lock is None


def test_a_wait_is_told_once(locks):
    told = []
    task = backlog_of(locks, told.append).first
    for text in ("for layers", "for layers", "for disk"):
        task.say(text)
    assert [step.text for step in told] == ["for layers", "for disk"]

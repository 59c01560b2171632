"""What a session does around building and verifying. Those two steps are replaced by stand-ins."""

from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
from msgspec import structs

from envbuild import pipeline
from envbuild.engines import discovery
from envbuild.engines.engine import Image
from envbuild.image.inventory import list_images
from envbuild.indexes.settings import Sources
from envbuild.matrix.tables import load_matrix
from envbuild.model.certificate import Certificate, Check, Level
from envbuild.model.request import Request
from envbuild.model.target import Target
from envbuild.pipeline import ProjectChecks, Session
from envbuild.verification.options import VerifyOptions

IMAGE = Image("envbuild:py3.12-0123abcd", "sha256:" + "0" * 64)
SAMPLE = min((Path(__file__).parents[1] / "samples").glob("certificate-1*.json"))


class FakeEngine(nullcontext):
    is_remote = False

    def __init__(self):
        super().__init__(self)
        self.tags = []

    def defer_build_cleanup(self):
        return nullcontext()

    def tag(self, image_id, name):
        self.tags.append(name)

    def images(self):
        return [IMAGE]


@pytest.fixture
def steps(shelf, monkeypatch):
    """Replace the steps that need containers, and return a record of how they were called."""
    certificate = msgspec.json.decode(SAMPLE.read_bytes(), type=Certificate)
    record = SimpleNamespace(engine=FakeEngine(), check_status="passed", check_runs=0)

    def build(context, engine, indexes, *, no_cache, **options):
        record.no_cache = no_cache
        return IMAGE

    def verify(image, engine, targets, options, *arguments, **keywords):
        record.options = options
        return [structs.replace(certificate, status="passed") for _ in targets]

    def run_checks(*arguments, **options):
        record.check_runs += 1
        return [Check("tests", record.check_status, None, "ran", command="pytest")]

    monkeypatch.setattr(pipeline, "build", build)
    monkeypatch.setattr(pipeline, "verify_image_for_targets", verify)
    monkeypatch.setattr(pipeline, "run_project_checks", run_checks)
    monkeypatch.setattr(discovery, "find_engine", lambda *arguments: record.engine)
    Path("envbuild.toml").write_text('python = "3.12"\n[[checks]]\nrun = "pytest"')
    return record


@pytest.mark.parametrize(("status", "code", "tags"), [("passed", 0, ["app:1"]), ("failed", 1, [])])
def test_only_an_image_that_passes_the_projects_checks_is_tagged(cli, steps, status, code, tags):
    steps.check_status = status
    reply = cli("make", "--tag", "app:1", "--json")
    assert (reply.code, steps.engine.tags) == (code, tags)
    assert (reply.json["image"]["ref"] == "app:1") == bool(tags)
    assert [image.status for image in list_images(steps.engine)] == [status]


def test_the_options_of_make_reach_the_build_and_the_verification(cli, steps):
    reply = cli("make", "--no-cache", "--require", "audited", "--workloads", "full", "--gpus=none")
    options = steps.options
    assert (reply.code, steps.no_cache, options.reuse) == (0, True, False)
    assert (options.require, options.workloads) == (Level.AUDITED, "full")
    assert options.selection.is_none


def test_the_public_make_returns_a_certificate_and_the_path_of_its_lock(steps):
    request = Request.parse(python="3.12")
    certificate, lock_path = pipeline.make(request, steps.engine, tags=["app:1"])
    assert (certificate.image.ref, lock_path.is_file(), steps.check_runs) == ("app:1", True, 0)


def test_the_projects_checks_run_once_and_count_for_every_target(steps):
    steps.check_status = "failed"
    session = Session(load_matrix(), Sources(), steps.engine)
    certificates = session.verify(IMAGE, [None, None], VerifyOptions(), ProjectChecks([], Path()))
    assert [certificate.status for certificate in certificates] == ["failed", "failed"]
    assert steps.check_runs == 1


def test_resolving_takes_a_vendors_build_only_if_the_indexes_allow_it():
    matrix = load_matrix()
    request = Request.parse(["torch==2.7.1"])
    target = Target.parse(["RTX 5090"], matrix=matrix)
    assert Session(matrix, Sources()).resolve(request, target).stack.cuda == "12.8"
    assert not Session(matrix, Sources(mirrors_only=True)).resolve(request, target).compatible

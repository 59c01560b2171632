"""``repro``, ``replay`` and ``bisect`` with a fake engine. tests/integration has a real one."""

import io
import json
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest
from msgspec import structs
from packaging.version import Version

from envbuild.bundles import bisection
from envbuild.bundles.bundle import read_bundle
from envbuild.bundles.capture import capture_bundle
from envbuild.bundles.draft import ReproOptions, draft_bundle
from envbuild.bundles.replay_bundle import ReplaySetup, replay_command
from envbuild.bundles.sandbox import SandboxPermissions
from envbuild.engines.images import Image
from envbuild.indexes.settings import Sources
from envbuild.matrix.tables import load_matrix
from envbuild.model.target import Target
from envbuild.pipeline import CachedLock, Session
from tests.support.bundles import members_of, tar_of
from tests.support.cells import CERTIFICATE

SECRET = "correct-horse-battery"
FAILURE = (1, f"{SECRET}\nModuleNotFoundError: No module named 'helper'\n", [])


class ScriptedEngine:
    """Gives each command the outcome that is set for its image's id, or else ``FAILURE``."""

    name = description = "fake"
    is_remote = needs_emulation = False
    shared_memory = 0
    storage = "."

    def __init__(self):
        self.outcomes = {}
        self.loaded_tags = []

    def run_with_limits(self, job, tail_size, progress):
        with tarfile.open(fileobj=io.BytesIO(), mode="w") as archive:
            job.folder(archive)
            self.working_folder = archive.getnames()
        return self.outcomes.get(job.image, FAILURE)

    def read_file(self, image_id, path):
        return None

    def images(self):
        return []

    def image(self, ref):
        return Image(ref, "loaded")

    def save(self, image_id, path):
        manifest = [{"Config": "c", "Layers": ["l", "l"], "RepoTags": ["python:latest"]}]
        files = {"manifest.json": json.dumps(manifest).encode(), "c": b'{"config": {}}', "l": b"x"}
        path.write_bytes(tar_of(files))

    def load(self, path):
        with tarfile.open(path) as archive:
            self.loaded_tags += json.load(archive.extractfile("manifest.json"))[0]["RepoTags"]

    def remove_image(self, name):
        self.loaded_tags.remove(name)


@pytest.fixture
def session():
    return Session(load_matrix(), Sources(), ScriptedEngine())


@pytest.fixture
def report(session, sample_lock, monkeypatch):
    """The report of a ``repro`` that has written bug.tar."""
    monkeypatch.setenv("SERVICE_TOKEN", SECRET)
    monkeypatch.setattr(Session, "build_and_verify", lambda *_: (Image("app", "id"), CERTIFICATE))
    Path("bug.py").write_text("import helper")
    Path("helper.py").touch()
    options = ReproOptions(
        Path("bug.tar"), ["python", "bug.py"], [], SandboxPermissions(), 9, with_image=True
    )
    draft = draft_bundle(options, session.indexes, session.matrix)
    cached = CachedLock(sample_lock, Path("unused.lock"), session.indexes)
    return capture_bundle(session, draft, cached, Target(), notes=[], omitted_from_packages={})


@pytest.fixture
def replay_setup(session, report):
    bundle = read_bundle(Path("bug.tar"))
    permissions = SandboxPermissions()
    return ReplaySetup(bundle, bundle.lock, bundle.record.call, permissions, Target(), session)


def test_repro_packs_the_redacted_failure_and_points_to_a_missing_module(session, report):
    members = members_of(Path("bug.tar"))
    assert (report.files, session.engine.working_folder) == (("bug.py",), ["work/bug.py"])
    assert members["output.txt"].startswith(b"****\n")
    assert SECRET.encode() not in b"".join(members.values())
    assert report.warnings[-1].endswith("add --include helper.py")
    assert "envbuild replay bug.tar" in report.summary
    assert b"--network none bug python bug.py" in members["README.md"]


@pytest.mark.parametrize(
    ("outcome", "reproduced", "inconclusive"),
    [
        (FAILURE, True, False),
        ((0, "", []), False, False),
        ((*FAILURE[:2], ["cpus"]), True, False),
        ((*FAILURE[:2], ["memory"]), False, True),
    ],
)
def test_replay_compares_the_failure(session, replay_setup, outcome, reproduced, inconclusive):
    session.engine.outcomes["loaded"] = outcome
    limits = structs.replace(replay_setup.permissions.limits, memory=2**30, cpus=1)
    session.engine.find_unenforced_limits = lambda *_: []
    setup = replace(replay_setup, permissions=SandboxPermissions(limits=limits))
    replayed = replay_command(setup, [], own_image=True)
    assert (replayed.reproduced, replayed.inconclusive) == (reproduced, inconclusive)
    assert (replayed.differences, session.engine.loaded_tags) == ((), [])


def test_bisect_skips_other_failures_and_keeps_two_images(session, replay_setup, monkeypatch):
    releases = [(Version(str(n)), "it has no wheel" if n == 4 else None) for n in range(1, 7)]
    session.engine.outcomes = {"lib==1": (0, "", []), "lib==2": (0, "", []), "lib==3": (2, "", [])}
    removed = []
    monkeypatch.setattr(bisection, "releases_between", lambda *_, **__: releases)
    monkeypatch.setattr(bisection, "remove_with_layers", lambda _, image: removed.append(image))
    monkeypatch.setattr(
        ReplaySetup, "update_lock", lambda setup, pins: structs.replace(setup.lock, notes=pins)
    )
    monkeypatch.setattr(ReplaySetup, "build_image", lambda _, lock: Image("app", lock.notes[0]))

    found = bisection.bisect_releases(replay_setup, "lib", Version("1"), Version("6"))
    assert (found.last_good, found.first_bad) == ("2", "5")
    assert [(release.version, release.detail) for release in found.untested] == [
        ("3", "another failure, exit code 2"),
        ("4", "it has no wheel"),
    ]
    assert sorted(removed) == ["lib==1", "lib==3", "lib==6"]

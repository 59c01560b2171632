"""Which steps of a Dockerfile get a secret."""

import re

import pytest
from msgspec import structs

from envbuild.image.render_context import render
from envbuild.indexes.apt_mirror import DebianMirror
from envbuild.indexes.installer_environment import make_apt_secret, make_sources_secret
from envbuild.indexes.settings import Sources
from envbuild.matrix.tables import load_shipped_matrix
from envbuild.model.lock import read_lock
from envbuild.model.target import Target
from envbuild.pipeline import Session
from envbuild.util.errors import BadInputError

# They handle no locked file, or only download.
TRUSTED = re.compile(r"/(setup|download|download_debs)\.sh|/system\.sh$|DOWNLOAD_TO=")


def steps_with_secrets(lock):
    """Yield each such step's secrets, whether locked files can reach it, and the image under it."""
    text = render(lock).files["Dockerfile"].decode().replace("\\\n", "")
    # On some engines a step can write to a stage that it mounts, so the installers count too.
    tainted, bases = {"installers"}, {}
    for line in text.splitlines():
        if found := re.fullmatch(r"FROM (\S+)(?: AS (\S+))?", line):
            parent, stage = found[1], found[2] or "last"
            bases[stage] = bases.get(parent, parent)
            if parent in tainted:
                tainted.add(stage)
        elif line.startswith(("RUN", "COPY --from")):
            is_foreign = line.startswith("RUN") and not TRUSTED.search(line)
            if is_foreign or tainted & set(re.findall(r"from=([\w-]+)", line)):
                tainted.add(stage)
                assert "from=downloader" not in line
            if secrets := re.findall(r"type=secret,id=(\w+)", line):
                yield secrets, stage in tainted, bases[stage]


@pytest.fixture
def lock(request):
    sample = read_lock(request.config.rootpath / "tests/samples/lock-1-sources.json")
    return structs.replace(sample, apt_requested=("tree",), toolkit=sample.conda[:1])


@pytest.mark.parametrize("python", ["2.7", "3.13"])
@pytest.mark.parametrize("devel", [False, True])
def test_no_step_with_a_secret_installs_a_locked_file_or_stands_on_one(lock, python, devel):
    lock = structs.replace(lock, stack=structs.replace(lock.stack, python=python), devel=devel)
    steps = list(steps_with_secrets(lock))
    assert len(steps) > 8
    assert [secrets for secrets, is_tainted, _ in steps if is_tainted] == []


def test_no_step_with_a_secret_installs_a_locked_debian_package(request):
    lock = read_lock(request.config.rootpath / "tests/samples/lock-2.json")
    assert b"system.sh --downloaded" in render(lock).files["Dockerfile"]
    steps = list(steps_with_secrets(lock))
    assert len(steps) > 4
    assert [secrets for secrets, is_tainted, _ in steps if is_tainted] == []


def test_a_base_that_the_lock_names_gets_no_login_for_an_index(lock):
    steps = steps_with_secrets(structs.replace(lock, base="stranger/base:1"))
    on_base = [secrets for secrets, _, base in steps if base == "${IMAGE_BASE}"]
    assert on_base == [["apt", "ca"], ["apt", "ca"]]
    sources = Sources(index_url="https://me:hunter2@index.example", proxies={"no_proxy": "a"})
    whole = make_sources_secret(sources, DebianMirror("http://mirror.example", None, None))
    assert make_apt_secret(whole) == b"no_proxy=a\nNO_PROXY=a\nAPT_MIRROR=http://mirror.example\n"


def test_a_lock_that_sets_a_foreign_variable_is_refused_by_make_too(sample_lock):
    lock = structs.replace(sample_lock, variables={"LD_PRELOAD": "/x.so"})
    with pytest.raises(BadInputError, match="sets LD_PRELOAD in the image"):
        Session(load_shipped_matrix(), Sources()).lock(lock, Target())

"""Images with conda packages, from a private channel on loopback."""

import json
import re
import shutil
import zipfile
from dataclasses import replace

import pytest

from envbuild.image.untrusted_build import build_untrusted
from envbuild.indexes.settings import Sources
from envbuild.matrix.tables import load_matrix
from envbuild.model.lock import parse_lock
from tests.integration.test_sealed import connected
from tests.support.conda_archives import write_conda_module, write_conda_package
from tests.support.marks import embedded_is_large, large
from tests.support.pixi import install_for_run, name_map, pixi_lock
from tests.support.user import check, failures
from tests.support.wheels import Index

PASSWORD = "channel-horse-battery"
TEXT = """it's "$HOME" `id` $(id) \\n \\ #é\\"""
# In the build, LD_LIBRARY_PATH is not set, so the last line stops this script there.
ACTIVATE = """
echo "a greeting that must not reach stdout"
set -eu
cd /
export EBTEST_DATA="$CONDA_PREFIX/share/it's"
export EBTEST_CHOSEN=by-the-package
export LD_LIBRARY_PATH="$CONDA_PREFIX/ebtest:$LD_LIBRARY_PATH"
"""
# It runs in the post-link script, and records what that could reach.
WITNESS = """
import json, os, socket
try:
    socket.socket()
    network = True
except OSError:
    network = False
seen = {"network": network, "secrets": os.listdir("/run/secrets"), "variables": dict(os.environ)}
seen["variables"].pop("HOSTNAME", None)
for name in ("HOME", "TMPDIR"):
    seen["variables"].pop(name)
json.dump(seen, open(os.environ["PREFIX"] + "/witness.json", "w"), sort_keys=True)
"""
SHOW = ["EBTEST_DATA", "EBTEST_CHOSEN", "EBTEST_TEXT", "LD_LIBRARY_PATH"]
ACTIVATED = [
    "/opt/env/share/it's",
    "by-the-project",
    TEXT,
    "/opt/env/ebtest:/project/lib:/usr/local/nvidia/lib:/usr/local/nvidia/lib64",
]


@pytest.fixture(scope="module")
def channel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("channels")
    files = {
        "etc/conda/activate.d/ebtest.sh": ACTIVATE,
        "bin/.ebtest-tool-post-link.sh": "python $PREFIX/share/witness.py",
        "share/witness.py": WITNESS,
    }
    write_conda_package(folder / "lab", "ebtest-tool", "1.0", files, depends=["python"])
    write_conda_module(folder / "lab", "ebtest-module", "1.0")
    with Index(folder, password=PASSWORD) as server:
        yield server


def write_environment(folder, channel, *dependencies):
    document = {
        "channels": [f"{channel.url}/lab", "conda-forge"],
        "dependencies": ["python=3.12", *dependencies],
        "variables": {
            "EBTEST_CHOSEN": "by-the-project",
            "EBTEST_TEXT": TEXT,
            "LD_LIBRARY_PATH": "/project/lib",
        },
    }
    # JSON is YAML too.
    (folder / "environment.yml").write_text(json.dumps(document, ensure_ascii=False))
    return ("-r", folder / "environment.yml")


@pytest.fixture(scope="module")
def arguments(channel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    return write_environment(folder, channel, "ebtest-tool", "ebtest-module")


@pytest.fixture(scope="module")
def made(user, arguments):
    result = user.json("make", *arguments)
    yield result
    user("prune", result["image"]["ref"], code=None)


def run_plain(user, image, *command, flags=()):
    return user.engine("run", "--rm", "--network=none", *flags, image, *command)


@embedded_is_large
def test_every_way_into_a_container_is_activated(user, made):
    image = made["image"]["ref"]
    assert run_plain(user, image, "printenv", *SHOW).splitlines() == ACTIVATED
    assert user("run", image, "--", "printenv", *SHOW).stdout.splitlines() == ACTIVATED
    in_python = f"import os\nfor name in {SHOW}: print(os.environ[name])"
    in_bash = f"printenv {' '.join(SHOW)}"
    # Like --entrypoint, `docker exec` skips the image's entry point.
    for program, *words in (("python", "-c", in_python), ("bash", "-c", in_bash)):
        output = run_plain(user, image, *words, flags=[f"--entrypoint={program}"])
        assert output.splitlines() == ACTIVATED
    output = run_plain(user, image, "EBTEST_TEXT", flags=["--entrypoint=printenv"])
    assert output == f"{TEXT}\n"

    script = "ebtest-module; pwd; printenv EBTEST_DATA; exit 0"
    output = run_plain(user, image, "bash", "-lc", script, flags=["--env=EBTEST_DATA=mine"])
    assert output.split() == ["1.0", "/work", "mine"]


@embedded_is_large
def test_a_post_link_script_runs_with_no_secret_and_no_network(user, made, channel):
    records = "/opt/envbuild /opt/env/conda-meta /opt/env/witness.json"
    script = f"cat /opt/env/witness.json; ! grep -rE '{PASSWORD}|:{channel.server_port}/' {records}"
    seen = json.loads(run_plain(user, made["image"]["ref"], "sh", "-c", script))
    assert (seen["network"], seen["secrets"]) == (False, [])
    assert seen["variables"]["PKG_NAME"] == "ebtest-tool"
    assert check(made, "import ebtest-module")["detail"] == "ebtest_module"
    assert check(made, "lock")["status"] == "passed"


@large
@pytest.mark.parametrize("user", ["embedded"], indirect=True)
def test_the_same_lock_gives_the_same_id(user, made, arguments):
    again = user.json("make", *arguments, "--no-cache")
    assert again["image"]["id"] == made["image"]["id"]


@large
@pytest.mark.parametrize("user", ["embedded"], indirect=True)
def test_apptainer_activates_the_environment(user, made, tmp_path):
    quick = user.with_env(APPTAINER_MKSQUASHFS_ARGS="-comp lz4")
    quick("export", made["image"]["ref"], "-o", tmp_path / "image.sif")
    output = user("run", tmp_path / "image.sif", "--", "printenv", *SHOW).stdout.splitlines()
    assert output[:3] == ACTIVATED[:3]
    assert "/opt/env/ebtest:" in output[3]


@large
@pytest.mark.parametrize("user", ["docker"], indirect=True)
def test_an_untrusted_locks_variables_stay_out_of_the_images_settings(user, made, channel):
    text = run_plain(user, made["image"]["ref"], "cat", "/opt/envbuild/envbuild.lock")
    # Another note makes it another lock, so that the ordinary image is not reused.
    lock = parse_lock(json.dumps(json.loads(text) | {"notes": ["from a stranger"]}), "the lock")
    with connected(user, channel) as (engine, _):
        sources = Sources.discover().with_channels([f"{channel.url}/lab"], load_matrix())
        image = build_untrusted(lock, engine, sources, matrix=load_matrix())
    assert not [name for name in image.variables if name.startswith("EBTEST")]
    assert "/project/lib" not in image.variables["LD_LIBRARY_PATH"]
    assert run_plain(user, image.ref, "printenv", *SHOW).splitlines() == ACTIVATED
    user("prune", image.ref)


@large
@pytest.mark.parametrize("user", ["docker"], indirect=True)
def test_packages_that_cannot_be_used_fail_and_a_wheel_over_conda_warns(user, tmp_path):
    folder = tmp_path / "lab"
    script = {"bin/.ebtest-data-post-link.sh": "exit 7"}
    write_conda_package(folder, "ebtest-data", "1.0", script)
    # A real program, which needs a library that does not exist.
    with open(shutil.which("true", path="/usr/bin:/bin"), "rb") as file:
        program = file.read().replace(b"libc.so.6\0", b"libq.so.6\0")
    write_conda_package(folder, "ebtest-program", "1.0", {"bin/ebtest-program": program})
    write_conda_module(folder, "ebtest-module", "1.0", code="import ebtest_absent")
    files = {"lib/python3.12/site-packages/ebtest_shared/code.py": ""}
    write_conda_package(folder, "ebtest-shared", "1.0", files)

    with Index(tmp_path) as server:
        wheel = server.add("ebtest-wheel", "1.0", module="ebtest_shared", under="simple")
        add_to_wheel(wheel, "ebtest_shared/code.py")
        names = ("ebtest-data", "ebtest-program", "ebtest-module", "ebtest-shared")
        wanted = write_environment(tmp_path, server, *names)
        made = user.json(
            "make", *wanted, "ebtest-wheel", "--extra-index-url", f"{server.url}/simple", code=1
        )
    certificate = made
    assert set(failures(certificate)) == {f"import {name}" for name in names[:3]}
    assert "post-link script" in check(certificate, "import ebtest-data")["detail"]
    assert "libq.so.6" in check(certificate, "import ebtest-program")["detail"]
    assert (
        "ebtest-wheel replaces files of conda's ebtest-shared"
        in (check(certificate, "lock")["detail"])
    )
    user("prune", made["image"]["ref"])


def add_to_wheel(wheel, path):
    with zipfile.ZipFile(wheel) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    [record] = (name for name in members if name.endswith("/RECORD"))
    members |= {path: b"", record: members[record] + f"{path},,\n".encode()}
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


@large
@pytest.mark.parametrize("user", ["docker"], indirect=True)
def test_bare_make_gives_the_versions_that_pixi_locked(user, tmp_path, tmp_path_factory):
    project, served = tmp_path / "project", tmp_path / "served"
    project.mkdir()
    write_conda_module(served / "lab", "ebtest-module", "1.0", depends=["ebtest-library"])
    write_conda_package(served / "lab", "ebtest-library", "1.0", {"share/ebtest": ""})
    with Index(served) as server:
        server.add("ebtest-greeting", "1.0", requires=["ebtest-words"], under="simple")
        server.add("ebtest-words", "1.0", under="simple")
        forge = Sources.discover().conda_channel_url("conda-forge")
        (project / "pixi.toml").write_text(f"""
            [workspace]
            channels = ["{server.url}/lab", "{forge}"]
            platforms = ["linux-64"]
            {name_map(project, f"{server.url}/lab", forge)}
            [dependencies]
            python = "3.12.*"
            ebtest-module = "*"
            [pypi-dependencies]
            ebtest-greeting = "*"
            [pypi-options]
            index-url = "{server.url}/simple"
            [activation.env]
            EBTEST_ROOT = "$PIXI_PROJECT_ROOT/data"
        """)
        lock = pixi_lock(install_for_run("pixi", tmp_path_factory), project, tmp_path / "cache")
        # Anything that ignores the lock now gets these.
        write_conda_module(served / "lab", "ebtest-module", "2.0")
        write_conda_package(served / "lab", "ebtest-library", "2.0", {"share/ebtest": ""})
        server.add("ebtest-words", "2.0", under="simple")
        image = replace(user, folder=project).json("make")["image"]["ref"]

    locked = set(re.findall(r"- conda: \S+/(\S+)\.(?:conda|tar\.bz2)", lock.read_text()))
    script = "printenv EBTEST_ROOT; ls /opt/env/conda-meta /opt/env/lib/python3.12/site-packages"
    root, *names = run_plain(user, image, "sh", "-c", script).split()
    # Every image has these two.
    names = [name for name in names if not name.startswith(("pip-", "python_abi-"))]
    assert {name.removesuffix(".json") for name in names if name.endswith(".json")} == {
        name for name in locked if not name.startswith(("pip-", "python_abi-"))
    }
    assert {name.removesuffix(".dist-info") for name in names if name.endswith(".dist-info")} == {
        "ebtest_module-1.0",
        "ebtest_greeting-1.0",
        "ebtest_words-1.0",
    }
    assert root == "/work/data"
    user("prune", image)

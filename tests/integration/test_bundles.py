"""``repro``, ``replay`` and ``bisect``, from the sender's machine to the recipient's."""

import io
import json
import re
import sys
import tarfile
from dataclasses import replace

import pytest

from tests.support.bundles import edited, members_of, pack, resealed, tar_of
from tests.support.marks import embedded_is_large, large
from tests.support.wheels import write_wheel

SURVEY = """
import json, os, socket
status = dict(line.split(":", 1) for line in open("/proc/self/status"))
open("out/written", "w").close()
print(json.dumps({
    "uid": os.getuid(),
    "capabilities": int(status["CapBnd"], 16),
    "no new privileges": int(status["NoNewPrivs"]),
    "interfaces": [name for _, name in socket.if_nameindex() if name.startswith(("lo", "e"))],
    "variables": dict(os.environ),
    "first process": open("/proc/1/environ").read(),
    "files": sorted(os.listdir()),
}))
raise SystemExit(3)
"""


def in_folder(user, folder):
    return replace(user, folder=folder)


def repro(user, *arguments, command=("python", "bug.py"), name="bug.tar.gz"):
    return user("repro", *arguments, "-o", name, "--json", "--", *command)


@embedded_is_large
def test_a_replay_is_confined_and_carries_no_credential(user, small, image, index, tmp_path):
    planted = ["in-the-environment", "in-a-dotenv-file", "of-a-proxy", index.password]
    (tmp_path / "bug.py").write_text(SURVEY)
    (tmp_path / ".env").write_text("SERVICE_TOKEN=in-a-dotenv-file\n")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/notes.txt").write_text(" ".join(planted))
    user = in_folder(user, tmp_path).with_env(
        HF_TOKEN=planted[0], FTP_PROXY="http://me:of-a-proxy@127.0.0.1:9", CUDA_LAUNCH_BLOCKING="1"
    )
    packing = repro(user, *small, "--include", ".")
    packed = json.loads(packing.stdout)
    assert (packed["bundle"], packed["exit_code"]) == ("bug.tar.gz", 3)
    assert packed["stack"]["python"] == "3.12"
    assert packed["size"] < 1_000_000
    assert "main index: ebtest-greeting, ebtest-words" in packed["summary"]
    members = members_of(tmp_path / "bug.tar.gz")
    assert json.loads(members["certificate.json"])["status"] == "passed"

    (tmp_path / "only-here").touch()
    recipient = user.with_env(CUDA_LAUNCH_BLOCKING="0", CUDA_MODULE_LOADING="EAGER")
    replaying = recipient("replay", "bug.tar.gz", "--json", code=None)
    replayed = json.loads(replaying.stdout)
    assert (replayed["exit_code"], replayed["differences"]) == (3, [])
    seen = json.loads(replayed["output"])
    assert (seen["uid"], seen["capabilities"], seen["no new privileges"]) == (54321, 0, 1)
    assert (seen["interfaces"], seen["files"]) == (["lo"], ["bug.py", "out"])
    assert seen["variables"]["CUDA_LAUNCH_BLOCKING"] == "1"
    assert not {"CUDA_MODULE_LOADING", "HF_TOKEN", "FTP_PROXY"} & seen["variables"].keys()
    assert not (tmp_path / "out/written").exists()

    said = packing.stdout + packing.stderr + replaying.stdout + replaying.stderr
    everything = said.encode() + b"".join(members.values())
    assert [secret for secret in planted if secret.encode() in everything] == []


@embedded_is_large
def test_a_shell_and_what_is_granted(user, small, image, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/mine").write_text("password: not-for-them\n")
    (tmp_path / "go").write_text('#!/bin/sh\necho "$API_KEY" > data/key; kill -SEGV $$\n')
    (tmp_path / "go").chmod(0o755)
    user, granted = in_folder(user, tmp_path), ["-e", "API_KEY=sent-apart", "--include", "data"]
    granted += ["-v", "data:/work/./data/"]
    packed = json.loads(repro(user, *small, *granted, command=["./go"], name="bug.zip").stdout)
    assert (packed["exit_code"], (tmp_path / "data/key").read_text()) == (139, "sent-apart\n")
    assert (tmp_path / "data/mine").read_text() == "password: not-for-them\n"
    assert b"sent-apart" not in b"".join(members_of(tmp_path / "bug.zip").values())
    shell = user.run(
        *("sh", "-c", 'echo "ls; exit 5" | "$@"', "sh", *user.program),
        *("replay", "bug.zip", "--shell"),
        code=5,
    )
    assert shell.stdout == "data\ngo\n"
    assert "./go" in shell.stderr


@pytest.fixture(scope="module")
def story(docker, small, tmp_path_factory):
    """A package of the sender's own, whose function is gone in 1.4, and a bundle that calls it."""
    folder = tmp_path_factory.mktemp("story")
    for minor in range(5):
        details = {"code": "def old(): pass" if minor < 4 else ""}
        details |= {2: {"python": "<3"}, 3: {"requires": ["ebtest-absent"]}}.get(minor, {})
        write_wheel(folder / "wheels", "ebtest-changing", f"1.{minor}", **details)
    write_wheel(folder / "wheels", "ebtest-changing", "1.4rc1")
    (folder / "bug.py").write_text("import ebtest_changing as c\nprint(object())\nc.old()\n")
    sender = in_folder(docker, folder)
    repro(sender, "--python", "3.12", "-f", "wheels", "ebtest-changing==1.4")
    return sender


def test_replay_builds_from_the_lock_and_never_from_the_enclosed_dockerfile(
    docker, story, tmp_path
):
    members = members_of(story.folder / "bug.tar.gz")
    members["context/Dockerfile"] = b"FROM scratch\nRUN false\n"
    # A lock that the engine has no image for, from a machine that has moved on.
    members = edited(members, "context/envbuild.lock", lambda lock: lock.update(notes=["x"]))
    members = edited(members, "bundle.json", lambda d: d["setting"]["system"].update({"g++": "1"}))
    gpu = {"gpu": "Tesla T4", "compute_capability": "7.5", "driver": "535.104.05"}
    members = edited(members, "bundle.json", lambda d: d["setting"].update(base="0", gpus=[gpu]))
    pack(tmp_path / "bug.tar", resealed(members))
    replayed = in_folder(docker, tmp_path).json("replay", "bug.tar", "--gpus", "none")
    assert (replayed["reproduced"], replayed["exit_code"]) == (True, 1)
    assert replayed["diagnosis"]["evidence"] == [replayed["error"]]
    assert {d["what"]: d["sender"] for d in replayed["differences"]} == {
        "GPU": "Tesla T4 (sm_75)",
        "driver": "535.104.05",
        "base image": "0",
        "Debian's g++": "1",
    }


@large
def test_bisect_and_then_the_fix(docker, story):
    ends = ["--package", "ebtest_changing", "--good", "1.0", "--bad", "1.4"]
    found = story.json("bisect", "bug.tar.gz", "-f", "wheels", *ends)
    assert (found["last_good"], found["first_bad"]) == ("1.1", "1.4")
    tried = {trial["version"]: trial["result"] for trial in found["tried"]}
    assert tried == {"1.0": "good", "1.1": "good", "1.2": "skipped", "1.3": "skipped", "1.4": "bad"}
    assert [trial["version"] for trial in found["untested"]] == ["1.2", "1.3"]
    assert found["differences"] == [{"name": "ebtest-changing", "before": "1.1", "after": "1.4"}]
    fixed = story("replay", "bug.tar.gz", "-f", "wheels", "--with", "ebtest-changing==1.1", code=1)
    assert "not reproduced: the command succeeds here" in fixed.stdout
    assert "ebtest-changing: 1.4 there, 1.1 here" in fixed.stdout
    ends[3::2] = "1.4", "1.1"
    assert "1.1 is not bad" in story("bisect", "bug.tar.gz", "-f", "wheels", *ends, code=1).stderr


@large
def test_a_hang_is_a_failure_too(docker, small, tmp_path):
    user = in_folder(docker, tmp_path)
    packed = json.loads(repro(user, *small, "--time-limit", "0.5", command=["sleep", "99"]).stdout)
    assert packed["exit_code"] == 124
    assert "no end after 0.5 s" in packed["summary"]
    assert user.json("replay", "bug.tar.gz")["timed_out"]
    assert "cut off" in user("replay", "bug.tar.gz", "--time-limit", "0.1", code=1).stdout


@large
def test_an_enclosed_image_needs_no_network_and_renames_nothing(user, small, image, tmp_path):
    user = in_folder(user, tmp_path)
    command = ["python", "-c", "import ebtest_greeting as g; g.absent"]
    repro(user, *small, "--with-image", command=command, name="bug.tar")
    members = members_of(tmp_path / "bug.tar")
    with tarfile.open(fileobj=io.BytesIO(members["image.tar"])) as saved:
        inner = {m.name: saved.extractfile(m).read() for m in saved if not m.isdir()}
    inner = edited(inner, "manifest.json", lambda m: m[0].update(RepoTags=["localhost/theirs:1"]))
    pack(tmp_path / "bug.tar", resealed(members | {"image.tar": tar_of(inner)}))
    before = user.engine("images", "--format={{.Repository}}:{{.Tag}}")
    replaying = user.run("unshare", "--net", *user.program, "replay", "bug.tar", "--json")
    assert json.loads(replaying.stdout)["reproduced"]
    assert "Loading the bundle's image" in replaying.stderr
    assert user.engine("images", "--format={{.Repository}}:{{.Tag}}") == before
    (tmp_path / "bug.tar").unlink()


@large
def test_the_readmes_commands_run_it_with_plain_docker(docker, story, tmp_path):
    user = in_folder(docker, tmp_path)
    user.run("tar", "xf", story.folder / "bug.tar.gz")
    user = in_folder(docker, tmp_path / "bug")
    user.run("sha256sum", "--check", "SHA256SUMS")
    run = re.search(r"^docker run .*", (user.folder / "README.md").read_text(), re.M)[0]
    # No registry is in reach, so the build needs this machine's base and sources.
    lock = ["--lock", "context/envbuild.lock", "-f", "context/layers/packages"]
    build = user.json("render", *lock, "-o", "ours")["command"]
    user.run("sh", "-c", re.sub(r"-t \S+ \S+$", "-t bug context", build))
    assert "has no attribute 'old'" in user.run("sh", "-c", run, code=1).stderr
    user.engine("rmi", "bug")


@large
def test_numpy_float_from_one_engine_to_the_other(docker, embedded, tmp_path):
    (tmp_path / "bug.py").write_text("import numpy\nnumpy.float(1)\n")
    sender = in_folder(embedded, tmp_path)
    recipient = in_folder(docker, tmp_path).with_env(ENVBUILD_HOME=str(tmp_path / "empty"))
    repro(sender, "--python", "3.9", "numpy==1.26.4")
    assert recipient.json("replay", "bug.tar.gz")["reproduced"]
    assert not recipient.json("replay", "bug.tar.gz", "--with", "numpy==1.23.5", code=1)[
        "reproduced"
    ]
    ends = ["--package", "numpy", "--good", "1.21.0", "--bad", "1.26.4"]
    found = recipient.json("bisect", "bug.tar.gz", *ends)
    assert (found["last_good"], found["first_bad"]) == ("1.23.5", "1.24.0")
    assert len(found["tried"]) <= 2 + 5


@large
def test_a_bug_from_a_virtual_environment(docker, tmp_path):
    user = in_folder(docker, tmp_path)
    user.run(sys.executable, "-m", "venv", "venv")
    user.run("venv/bin/pip", "install", "--quiet", "requests==2.31.0", "idna==3.4")
    command = ["venv/bin/python", "-m", "pip", "freeze", "--all"]
    repro(user, "--from-env", "venv", command=command)
    assert user.json("replay", "bug.tar.gz")["output"] == user.run(*command).stdout

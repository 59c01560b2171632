"""A cluster's account: not root, with no engine, no newuidmap and no subordinate ids."""

import signal
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support import daemons
from tests.support.accounts import UID, ordinary_account, processes_of
from tests.support.emulation import find_qemu
from tests.support.faults import FaultyIndex
from tests.support.marks import large
from tests.support.plans import eventually
from tests.support.user import new_user, statuses

# The inner namespace gets the limit, so that this machine's own setting stays as it is.
FORBID_NAMESPACES = (
    *("unshare", "--user", "--map-root-user", "sh", "-ec"),
    'echo 0 > /proc/sys/user/max_user_namespaces; exec setpriv --bounding-set=-all "$@"',
    "sh",
)


@pytest.fixture(scope="module")
def account():
    with ordinary_account() as user:
        yield user


@pytest.fixture(scope="module")
def certificate(account, small):
    return account.json("make", *small)


def engine_folder(account):
    return Path(account.env["HOME"], ".local/share/envbuild/engine")


def test_a_first_make_ends_in_a_certificate(account, certificate):
    assert certificate["status"] == statuses(certificate)["lock"] == "passed"
    assert certificate["host"]["engine"].startswith("embedded")
    eventually(lambda: processes_of(account) == [])


def test_what_run_writes_belongs_to_the_user(account, certificate):
    script = "python -c 'import ebtest_greeting' && touch made ~/kept && chown 5:5 made"
    account("run", certificate["image"]["ref"], "--", "sh", "-c", script)
    made = (account.folder / "made").stat()
    assert (made.st_uid, made.st_gid) == (UID, UID)
    eventually(lambda: processes_of(account) == [])


def test_a_qemu_on_path_is_all_that_arm_needs(account):
    qemu = Path(account.env["PATH"], "qemu-aarch64-static")
    qemu.unlink(missing_ok=True)
    qemu.symlink_to(find_qemu())
    script = (
        "from envbuild import find_engine\n"
        "from envbuild.engines.platforms import require_platform\n"
        "from envbuild.model.platform import LINUX_ARM64\n"
        "with find_engine() as first, find_engine() as second:\n"
        "    require_platform(first, LINUX_ARM64)\n"
        "    require_platform(second, LINUX_ARM64)\n"
    )
    account.run(*account.program[:-2], "-c", script)
    eventually(lambda: processes_of(account) == [])


@large
@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize(
    "number",
    [signal.SIGKILL, signal.SIGINT, signal.SIGTERM],
    ids=lambda number: number.name,
)
def test_an_interrupted_build_leaves_nothing(account, certificate, small, tmp_path, number):
    with FaultyIndex(tmp_path / "index") as faulty:
        faulty.add("ebtest-frail", "1.0", code=f"# {tmp_path}")
        arguments = (*small, "ebtest-frail", "--extra-index-url", faulty.url)
        account("render", *arguments, "-o", f"context-{number}")
        with faulty.failing("stall", "whl"), account.start("make", *arguments) as process:
            eventually(faulty.held.is_set, process)
            process.send_signal(number)
            process.communicate()
            if number == signal.SIGKILL:
                eventually(lambda: not any(" build " in p for p in processes_of(account)))
                account("images")
            eventually(faulty.hung_up.is_set, seconds=60)
    eventually(lambda: processes_of(account) == [])
    assert list(engine_folder(account).glob("tmp/buildah[0-9]*")) == []
    assert list(engine_folder(account).glob("storage/overlay-containers/*/userdata")) == []


@large
def test_one_command_does_not_stop_the_engine_under_another(account, certificate):
    script = "touch started; until [ -e finish ]; do sleep 0.1; done; echo whole"
    with account.start("run", certificate["image"]["ref"], "--", "sh", "-c", script) as process:
        eventually((account.folder / "started").exists, process)
        account("prune")
        assert (engine_folder(account) / "run/libpod/tmp/pause.pid").exists()
        (account.folder / "finish").touch()
        assert process.communicate()[0].endswith("whole\n")
    eventually(lambda: processes_of(account) == [])


@large
def test_a_debian_package_may_give_files_to_another_group(account, certificate, small):
    # Its ssh-agent belongs to the group _ssh.
    ref = account.json("make", *small, "--apt", "openssh-client")["image"]["ref"]
    assert account("run", ref, "--", "stat", "-c%g", "/usr/bin/ssh-agent").stdout == "0\n"


@large
def test_a_bundle_is_made_and_replayed(account, certificate, small):
    command = ("python", "-c", "open('out', 'w'); raise ValueError('the bug')")
    account("repro", *small, "-o", "bug.tgz", "--with-image", "--", *command)
    lifted = ("--memory", "0", "--cpus", "0", "--pids-limit", "0")
    assert " ".join(lifted) in account.json("replay", "bug.tgz", code=3)["error"]["hint"]
    assert account.json("replay", "bug.tgz", *lifted)["reproduced"]


def test_a_kernel_without_user_namespaces_is_named_before_any_download(tmp_path):
    user = new_user(tmp_path, "embedded")
    user = replace(user, program=(*FORBID_NAMESPACES, sys.executable, "-m", "envbuild"))
    daemons.need(user.run(*FORBID_NAMESPACES, "true", code=None).returncode == 0, "user namespaces")
    error = user.json("make", "six", code=3)["error"]
    assert "user.max_user_namespaces is 0" in error["message"]
    assert "sudo sysctl -w user.max_user_namespaces=15000" in error["hint"]
    assert list(tmp_path.glob("home/data/tools/*")) == []
    problems = user.json("doctor", code=None)["problems"]
    [problem] = (problem for problem in problems if problem["cause"] == "engine")
    assert (problem["message"], problem["fix"]) == (error["message"], error["hint"])

"""Faults during a build. Each ends in success, or in an error that the same command gets past."""

import json
import signal
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

import pytest

from tests.support.faults import (
    ADVICE,
    FaultyIndex,
    Proxy,
    damage_all,
    leftovers,
    mounted,
    own_hosts,
)
from tests.support.marks import large
from tests.support.plans import eventually
from tests.support.wheels import write_wheel


@pytest.fixture
def faulty(tmp_path):
    with FaultyIndex(tmp_path / "index") as server:
        yield server


@pytest.fixture
def wanted(user, small, image, faulty, tmp_path):
    """A request that is locked already, whose last package comes from the faulty index."""
    faulty.add("ebtest-frail", "1.0", code=f"# {tmp_path}")
    arguments = (*small, "ebtest-frail", "--extra-index-url", faulty.url)
    user("render", *arguments, "-o", tmp_path / "context")
    return arguments


@large
def test_a_build_names_each_fault_of_its_index_and_then_succeeds(user, wanted, faulty):
    cases = [(fault, "whl", 3, advice) for fault, advice in ADVICE.items()]
    cases += [(401, "frail/$", 3, "login"), ("garble", "whl", 1, "not the one that was locked")]
    # The release is gone from the page, or only its file is.
    cases += [(404, pattern, 3, "--upgrade") for pattern in ("frail/$", "whl")]
    for fault, pattern, code, advice in cases:
        hasty = user.with_env(UV_HTTP_RETRIES="0", UV_HTTP_TIMEOUT="1" if fault == "stall" else "")
        with faulty.failing(fault, pattern):
            error = hasty.json("make", *wanted, code=code)["error"]
        assert advice in error["hint"], error
    with faulty.failing("drop", "whl", times=1):
        assert user.json("make", *wanted)["status"] == "passed"


@large
@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=lambda n: n.name)
def test_a_build_ends_with_its_envbuild(user, wanted, faulty, number):
    with faulty.failing("stall", "whl"), user.start("make", *wanted) as process:
        eventually(faulty.held.is_set, process)
        process.send_signal(number)
        process.communicate()
        if number == signal.SIGKILL:
            user("prune")
        eventually(faulty.hung_up.is_set, seconds=60)
    assert user.json("make", *wanted)["status"] == "passed"
    assert leftovers(user) == []


@large
def test_prune_waits_for_a_build_or_leaves_it_alone(user, wanted, faulty):
    with faulty.failing("stall", "whl", times=1), user.start("make", *wanted) as process:
        eventually(faulty.held.is_set, process)
        user("prune")
        with user.start("prune", "--all") as pruning:
            assert "Waiting" in pruning.stdout.readline()
            pruning.terminate()
        faulty.released.set()
        said = process.communicate()[0]
    assert process.returncode == 0, said


@large
def test_four_makes_at_once(user, small, image, faulty, tmp_path):
    for name in "abcde":
        faulty.add(f"ebtest-{name}", "1.0", code=f"# {tmp_path}")
    for names in ("aaaa", "bcde"):
        flags = (*small, "--extra-index-url", faulty.url)
        processes = [
            user.start("make", *flags, f"ebtest-{name}", "--tag", f"crowd:{place}")
            for place, name in enumerate(names)
        ]
        said = [process.communicate()[0] for process in processes]
        assert [process.returncode for process in processes] == [0] * 4, said
        assert sum("Building: Your packages" in text for text in said) == len(set(names))
        for place, name in enumerate(names):
            user.python(f"crowd:{place}", f"import ebtest_{name}")
    user("prune", *(f"crowd:{place}" for place in range(4)))
    assert "crowd" not in user.engine("images")
    assert leftovers(user) == []


@large
def test_every_cached_file_may_be_damaged(user, small, image, faulty, tmp_path):
    for place, damage in enumerate([lambda b: b[: len(b) // 2], lambda b: b"\xff" * len(b)]):
        faulty.add(f"ebtest-after-{place}", "1.0")
        assert {"uv", "conda", "certificates"} <= damage_all(
            Path(user.env["ENVBUILD_HOME"]), damage
        )
        flags = (f"ebtest-after-{place}", "--extra-index-url", faulty.url)
        assert user.json("make", *small, *flags)["status"] == "passed"
        assert user.json("make", *small)["image"]["ref"] == image


@large
def test_a_proxy_an_authority_a_password_and_a_read_only_folder(user, small, image, tmp_path):
    odd = tmp_path / "Données de José, 2 (copie)"
    odd.mkdir()
    index = FaultyIndex(tmp_path / "index", password="p@ss wörd/#1")
    index.add("ebtest-inner", "1.0", code=f"# {tmp_path}")
    authority = index.encrypt(odd)
    with (
        index,
        Proxy(index, "clerk:proxy-secret") as proxy,
        mounted(odd / "été", "size=1m") as work,
    ):
        write_wheel(work / "mes roues", "ebtest-near", "1.0")
        (work / "à faire.txt").write_text("--find-links 'mes roues'\nebtest-near\nebtest-inner\n")
        user.run("mount", "-o", "remount,ro", work)
        url = f"https://user:{quote(index.password, safe='')}@{proxy.hidden}"
        flags = (*small, "-r", "à faire.txt", "--extra-index-url", url)
        # The proxy leads to that index alone.
        others = ",".join(own_hosts())
        clerk = replace(user, folder=work).with_env(no_proxy=others, UV_HTTP_RETRIES="0")
        stranger = clerk.with_env(https_proxy=proxy.url.replace("proxy-secret", "wrong"))
        assert "proxy wants a login" in stranger.json("make", *flags, code=3)["error"]["hint"]
        clerk = clerk.with_env(https_proxy=proxy.url)
        assert "SSL_CERT_FILE" in clerk.json("make", *flags, code=3)["error"]["hint"]
        result = clerk.with_env(PIP_CERT=str(authority))("make", *flags, "--json")
        ref = json.loads(result.stdout)["image"]["ref"]
        source = "import ebtest_inner, ebtest_near, os; print(*sorted(os.listdir()), sep=',')"
        assert clerk.python(ref, source) == "mes roues,à faire.txt"
    shown = result.stdout + result.stderr + user.engine("history", "--no-trunc", ref)
    assert "proxy-secret" not in shown
    assert "rd%2F" not in shown

"""Indexes that misbehave while envbuild itself, uv or rattler is reading them on this machine."""

from contextlib import contextmanager
from pathlib import Path

import pytest

from envbuild.engines import conda_tools
from envbuild.indexes.http import HttpClient
from envbuild.indexes.settings import Sources
from envbuild.util.errors import EnvbuildError
from envbuild.util.progress import SILENT
from tests.support.faults import ADVICE, FaultyIndex, damage_all, filled, mounted
from tests.support.registries import serving

large = pytest.mark.large


@pytest.fixture
def index(shelf, monkeypatch):
    """It serves the shelf's conda channel too."""
    monkeypatch.delenv("PIP_NO_INDEX")
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    with FaultyIndex(shelf.folder, password="right-horse") as server:
        server.add("app", "1.0")
        monkeypatch.setenv("PIP_INDEX_URL", server.url)
        monkeypatch.setenv("CONDA_CHANNEL_ALIAS", server.url)
        yield server


@pytest.fixture
def render(cli, index):
    return lambda: cli("render", "app", "--python", "3.12", "-o", "out", "--json")


@pytest.fixture
def failing(index, monkeypatch):
    @contextmanager
    def struck(fault, pattern):
        with index.failing(fault, pattern), monkeypatch.context() as patch:
            if fault == "stall":
                patch.setenv("UV_HTTP_TIMEOUT", "1")
            yield

    return struck


@pytest.mark.parametrize(
    "pattern",
    [r"app.*\.whl", *(pytest.param(p, marks=large) for p in ("/app/$", "repodata.json$"))],
)
def test_locking_names_each_fault_and_then_succeeds(render, failing, pattern):
    for fault, advice in ADVICE.items():
        with failing(fault, pattern):
            reply = render()
        assert (reply.code, advice in reply.json["error"]["hint"]) == (3, True), reply.err
        assert "horse" not in reply.out + reply.err
    assert render().code == 0


@pytest.mark.parametrize("fault", ADVICE)
def test_a_download_names_each_fault_and_then_succeeds(index, failing, fault):
    wheel = index.add("app", "1.0")

    def download():
        return HttpClient(Sources()).download(f"{index.url}/app/{wheel.name}", wheel.name, None)

    with failing(fault, "whl"), pytest.raises(EnvbuildError) as raised:
        download()
    assert (raised.value.exit_code, ADVICE[fault] in raised.value.hint) == (3, True)
    assert "urllib3" not in raised.value.message
    assert download().read_bytes() == wheel.read_bytes()


@pytest.mark.parametrize(("asked", "waited"), [("3600", [20]), ("2", [2]), ("soon", [])])
def test_a_busy_server_is_asked_again_but_not_waited_for_an_hour(monkeypatch, asked, waited):
    answers, pauses = [(200, {}, b"content"), (429, {"Retry-After": asked}, b"")], []
    monkeypatch.setattr("time.sleep", pauses.append)
    with serving(lambda _: answers.pop()) as address:
        client = HttpClient(Sources())
        assert client.read_body(client.get(f"http://{address}/file")) == b"content"
    assert pauses == waited


@pytest.mark.parametrize("value", ["soon", "0", "-1", "1.5"])
def test_a_timeout_that_is_no_number_is_named(render, monkeypatch, value):
    monkeypatch.setenv("UV_HTTP_TIMEOUT", value)
    reply = render()
    assert (reply.code, "UV_HTTP_TIMEOUT" in reply.err) == (2, True)


@pytest.mark.parametrize(
    "fault", ["stall", *(pytest.param(f, marks=large) for f in ("drop", "garble", 401, 429, 503))]
)
def test_installing_a_tool_names_each_fault_and_then_succeeds(shelf, index, failing, fault):
    shelf.add_conda_file("tool", {"bin/tool": b"whole"}, "noarch")

    def install():
        return conda_tools.install_tool("tool", ["tool"], Sources.discover(), SILENT)

    with failing(fault, r"tool.*bz2"), pytest.raises(EnvbuildError) as raised:
        install()
    assert ADVICE.get(fault, "damaged") in raised.value.hint, raised.value.message
    assert conda_tools.find_installed_tool("tool") is None
    assert (install() / "bin/tool").read_bytes() == b"whole"


def test_every_file_in_envbuilds_folder_may_be_damaged(render, blank_machine):
    assert render().code == 0
    lock = Path("out/envbuild.lock").read_bytes()
    damaged = damage_all(blank_machine / "envbuild", lambda content: content[: len(content) // 2])
    assert {"uv", "conda", "locks"} <= damaged
    reply = render()
    assert reply.code == 0, reply.err
    assert Path("out/envbuild.lock").read_bytes() == lock


def test_a_full_disk_under_envbuilds_folder_is_named(render, tmp_path, monkeypatch):
    with mounted(tmp_path / "disk", "size=4m") as disk:
        monkeypatch.setenv("ENVBUILD_HOME", str(disk / "home"))
        for room in range(0, 200_000, 4096):
            with filled(disk, room):
                reply = render()
            if reply.code == 0:
                break
            assert (reply.code, "space" in reply.json["error"]["hint"]) == (3, True), reply.err
        assert room > 0
        assert render().code == 0

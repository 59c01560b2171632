import shlex
from pathlib import Path

import pytest

from envbuild.indexes.conda_channels import channel_name, default_channel_url, find_public_channel
from envbuild.indexes.conda_forge import conda_package_url
from envbuild.indexes.settings import Sources
from envbuild.matrix.tables import load_shipped_matrix
from envbuild.model.lock import read_lock
from envbuild.util.errors import BadInputError, UnavailableError
from tests.support.conda_channels import Channel, conda_package, conda_versions, has_note
from tests.support.offline import versions
from tests.support.wheels import Index

PASSWORD = "right-horse-battery"


@pytest.fixture
def server(tmp_path, forge, monkeypatch):
    """A channel named team, whose tqdm has a newer namesake on conda-forge."""
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    Channel(tmp_path / "served" / "team").add_python("tqdm", "1.0")
    forge.add_python("tqdm", "4.0")
    with Index(tmp_path / "served", PASSWORD) as index:
        yield index


@pytest.mark.parametrize("way", ["channel", "prefix", "custom_channels", "channels"])
def test_a_private_channel_is_locked_by_name_only(server, only_forge, lock, way):
    url = f"{server.url}/team"
    settings = {"custom_channels": f"  team: {server.url}\n", "channels": f"channels: [{url}]\n"}
    only_forge.write_text(only_forge.read_text() + settings.get(way, ""))
    channels = {"channel": [url], "custom_channels": ["team"]}.get(way, [])
    sources = Sources.discover()
    found = lock(f"{url}::tqdm" if way == "prefix" else "tqdm", channels=channels, sources=sources)

    package = conda_package(found, "tqdm")
    assert (package.version, package.channel, package.provides) == ("1.0", "team", {"tqdm": "1.0"})
    assert not any(word in found.dumps().decode() for word in (PASSWORD, "127.0.0.1", "://"))
    if way not in settings:
        sources = sources.with_channels([url], load_shipped_matrix())
    assert conda_package_url(package, sources) == f"{url}/noarch/{package.file}"


def test_a_private_package_is_never_replaced(shelf, server, lock):
    shelf.add("tqdm", "4.0")
    with pytest.raises(BadInputError, match="tqdm"):
        lock("tqdm=4", channels=[f"{server.url}/team", "defaults"])


@pytest.mark.parametrize("fault", ["login", "missing", "unset", "public name"])
def test_another_channel_that_is_out_of_reach_is_exit_3(server, lock, fault):
    channel = {
        "login": server.url.replace("right", "wrong") + "/team",
        "missing": f"{server.url}/nothing",
        "unset": "team",
        "public name": f"{server.url}/nvidia",
    }[fault]
    with pytest.raises(UnavailableError, match=channel_name(channel)) as caught:
        lock("tqdm", channels=[channel])
    assert "horse" not in f"{caught.value.message} {caught.value.hint}"


@pytest.mark.parametrize(
    "setting", ["channels: [URL]", "channels: [team]\ncustom_multichannels: {team: [URL]}"]
)
def test_a_private_channel_in_condas_settings_may_have_a_public_name(
    server, only_forge, lock, setting
):
    setting = setting.replace("URL", f"'{server.url}/main'")
    only_forge.write_text(f"{only_forge.read_text()}{setting}\n")
    with pytest.raises(UnavailableError, match="channel main"):
        lock("tqdm", sources=Sources.discover())


def test_a_closed_public_channel_is_replaced_and_named(shelf, forge, lock):
    forge.add_python("tqdm", "4.64.0")
    forge.add_python("pytorch_geometric", "2.3.0", provides="torch_geometric")
    forge.add_python("xformers", "0.0.30")
    shelf.add("xformers", "0.0.18")
    specs = ["tqdm=4.64.0=py38_0", "pyg::pyg=2.3.0", "xformers::xformers=0.0.18"]
    found = lock(*specs, channels=["defaults"])
    assert {"tqdm", "pytorch_geometric"} <= set(conda_versions(found))
    assert (versions(found)["xformers"], found.requested) == ("0.0.18", ("xformers",))
    assert has_note(found, "defaults, pyg, xformers")
    assert has_note(found, "Python index", "xformers")


def test_a_name_in_no_table_never_goes_to_the_python_index(shelf, lock):
    shelf.add("hmmer", "3.3")
    with pytest.raises(BadInputError, match=r"No usable channel has hmmer .*bioconda"):
        lock("hmmer=3.3", channels=["bioconda"])


def test_an_export_from_another_platform_keeps_its_releases(shelf, forge, lock):
    forge.add("openssl", "3.0")
    forge.add("jpeg", "9e")
    forge.add_python("six", "1.16.0", "openssl 3.*")
    forge.add_python("tqdm", "4.64.0", "python <3")
    shelf.add("tqdm", "4.64.0")
    found = lock(
        *("ca-certificates=2022.1=haa95532_0", "openssl=1.1.1=h2bbff1b_0", "jpeg=9e=h2bbff1b_0"),
        *("python=3.9.7=h6244533_1", "pywin32=302=py39h2bbff1b_2", "vc=14.2=h21ff451_1"),
        *("six=1.16.0=pyhd3eb1b0_1", "tqdm=4.64.0=py39haa95532_0"),
        python=None,
    )
    expected = {"jpeg": "9e", "openssl": "3.0", "six": "1.16.0"}
    assert conda_versions(found) == expected | {"python": "3.9.1", "python_abi": "3.9"}
    assert versions(found)["tqdm"] == "4.64.0"
    assert has_note(found, "left out", "pywin32", "vc")
    assert has_note(found, "not pinned", "openssl")
    assert has_note(found, "python ==3.9.7")


def test_a_pinned_file_with_another_hash_is_refused(forge, lock):
    forge.add("sox", "1.0")
    with pytest.raises(BadInputError, match=r"sox-1\.0-0\.tar\.bz2 .* hash"):
        lock("sox", conda_pins=[f"conda-forge::sox ==1.0 0[sha256={'a' * 64}]"])


def test_a_refusal_names_the_smallest_change_and_that_locks(cli, forge):
    for version in ("1.0", "2.0"):
        forge.add("codec", version)
    forge.add("player", "1.0", "codec 2.*")
    forge.add("sox", "1.0")
    Path("e.yml").write_text("dependencies: [python=3.12, player, codec=1, sox=1.0, no-such]")
    command = ("render", "-r", "e.yml", "-o", "out", "--json")
    reply = cli(*command)
    error = reply.json["error"]
    assert (reply.code, "codec 1.* conflicts" in error["message"]) == (2, True)
    words = shlex.split(error["hint"])
    flags = words[words.index("--override") :][:4]
    assert flags == ["--override", "codec==2.0", "--override", 'no-such; sys_platform=="never"']
    assert cli(*command, *flags).code == 0
    assert conda_versions(read_lock(Path("out/envbuild.lock")))["codec"] == "2.0"


@pytest.mark.parametrize(
    ("channel", "name", "is_public"),
    [
        ("nvidia/label/cuda-11.8.0", "nvidia/label/cuda-11.8.0", True),
        ("https://mirror.example/anaconda/pkgs/main", "pkgs/main", True),
        ("https://mirror.example/anaconda/cloud/pytorch", "pytorch", True),
        ("https://corp.example/pkgs/team", "team", False),
        ("https://corp.example/conda/pytorch", "pytorch", False),
        ("https://corp.example/t/secret-token-1/team", "team", False),
        ("https://corp.example/t/secret-token-1", "unnamed", False),
        ("/srv/my channel", "my_channel", False),
    ],
)
def test_the_names_of_channels(channel, name, is_public):
    assert channel_name(channel) == name
    assert bool(find_public_channel(channel, load_shipped_matrix())) == is_public


def test_a_url_on_condas_default_server_counts_as_its_name():
    url = default_channel_url("somebody")
    sources = Sources(mirrors_only=True).with_channels([url], load_shipped_matrix())
    with pytest.raises(UnavailableError, match="somebody"):
        sources.conda_channel_url("somebody")

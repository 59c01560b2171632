import pytest

from envbuild.indexes.settings import Sources
from tests.support.conda_channels import Channel


@pytest.fixture
def forge(shelf):
    return Channel(shelf.channel)


@pytest.fixture
def lock(shelf):
    """Lock conda specs on Python 3.12, unless told otherwise."""

    def run(*conda, pip=(), **options):
        options.setdefault("python", "3.12")
        return shelf.lock(*pip, conda=conda, **options)

    return run


@pytest.fixture
def only_forge(shelf, monkeypatch, blank_machine):
    """Settings that give a URL for conda-forge and for no other channel."""
    monkeypatch.delenv("CONDA_CHANNEL_ALIAS")
    condarc = blank_machine / "home" / ".condarc"
    condarc.write_text(f"custom_channels:\n  conda-forge: {shelf.folder.as_uri()}\n")
    assert Sources.discover().conda_channel == shelf.channel.as_uri()
    return condarc

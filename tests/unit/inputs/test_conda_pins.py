"""What the user asks for wins over a conda lock's pin, as it does over a Python lock's."""

import json
from pathlib import Path

import pytest

from envbuild.model.lock import read_lock
from tests.support.conda_channels import Channel, conda_versions


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--conda", "sox>=1"], "1.0"),
        (["--conda", "sox=3"], "3.0"),
        (["--upgrade-package", "sox"], "2.0"),
    ],
)
def test_a_pin_gives_way_only_as_far_as_it_must(cli, shelf, flags, expected):
    records = [Channel(shelf.channel).add("sox", version) for version in ("1.0", "2.0", "3.0")]
    package = {"name": "sox", "version": "1.0", "manager": "conda", "platform": "linux-64"}
    package["url"] = f"{shelf.channel.as_uri()}/linux-64/sox-1.0-0.tar.bz2"
    package["hash"] = {"sha256": records[0]["sha256"]}
    document = {"version": 1, "metadata": {"channels": []}, "package": [package]}
    Path("conda-lock.yml").write_text(json.dumps(document))
    Path("environment.yml").write_text("dependencies: [python=3.12, sox<3]")
    reply = cli("lock", "-r", "conda-lock.yml", *flags)
    assert reply.code == 0, reply
    assert conda_versions(read_lock(Path("envbuild.lock")))["sox"] == expected

"""What is handed to strangers: the attached certificate, and the SBOM."""

import json
from pathlib import Path

import msgspec
import pytest
from msgspec import structs

from envbuild.engines.engine import Image
from envbuild.image.debian_packages import SystemPackage
from envbuild.indexes.settings import Sources
from envbuild.model.certificate import Certificate, Check
from envbuild.publishing.public_certificate import public
from envbuild.publishing.sbom import bill
from tests.support.sbom import packages_in

SAMPLES = sorted((Path(__file__).parents[2] / "samples").glob("certificate-1*.json"))


def sample(path=SAMPLES[0]):
    return structs.replace(msgspec.json.decode(path.read_bytes(), type=Certificate), reused=None)


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.name)
def test_an_ordinary_certificate_loses_nothing(path):
    assert public(sample(path), Sources()) == sample(path)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ('mounting "/srv/ada/libcuda.so" fails', 'mounting "(a path)" fails'),
        ("source=/mnt/ada: denied, as in ~/x.", "source=(a path): denied, as in (a path)."),
        ("in {work}/secret plan", "in (a path) plan"),
        ("from https://ada:hunter22@index.example/simple.", "from (a URL)."),
        ("with hunter22", "with ****"),
        ("/opt/env/lib/libz.so, not /opt/env-ada/x", "/opt/env/lib/libz.so, not (a path)"),
        ("Driver/library mismatch on linux/amd64, 1 / 2", None),
    ],
)
def test_paths_and_credentials_are_taken_out(text, shown, tmp_path, monkeypatch):
    (work := tmp_path / "Ada Lovelace").mkdir()
    monkeypatch.chdir(work)
    text = text.format(work=work)
    check = Check("own", "passed", None, text, output="printed", command="typed")
    given = structs.replace(sample(), checks=(check,), warnings=(text,), not_tested=(text,))
    found = public(given, Sources(index_url="https://ada:hunter22@index.example/simple"))
    assert {found.checks[0].detail, *found.warnings, *found.not_tested} == {shown or text}
    assert (found.checks[0].output, found.checks[0].command) == (None, "(withheld)")


@pytest.mark.parametrize("release", ['ID=ubuntu\nVERSION_ID="22.04"\n', ""])
def test_the_sbom_is_valid_and_has_every_locked_file(sample_lock, release):
    wheel = structs.replace(sample_lock.wheels[0], version="2.7.1+cu126")
    wheels = (wheel, *sample_lock.wheels[1:])
    lock = structs.replace(sample_lock, wheels=wheels, toolkit=sample_lock.conda[:1])
    system = [SystemPackage("g++", "4:12.2.0-3+b1", "amd64")]
    text = msgspec.json.encode(bill(Image("app:1", "sha256:00"), lock, system, release)).decode()
    found = packages_in(text)
    assert (found[0].name, found[0].version) == (wheel.name, "2.7.1+cu126")
    assert str(found[-1]) == (
        "pkg:deb/ubuntu/g%2B%2B@4:12.2.0-3%2Bb1?arch=amd64&distro=ubuntu-22.04"
        if release
        else "pkg:deb/debian/g%2B%2B@4:12.2.0-3%2Bb1?arch=amd64"
    )
    hashes = [h["content"] for c in json.loads(text)["components"] for h in c.get("hashes", ())]
    assert hashes == [file.sha256 for file in (*lock.distributions, *lock.conda)]
    with pytest.raises(AssertionError):
        packages_in(text.replace("SHA-256", "sha256"))

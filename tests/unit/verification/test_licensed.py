"""A framework that does not start without a licence."""

import pytest

from envbuild.matrix.tables import load_shipped_matrix
from envbuild.model.certificate import Level
from envbuild.model.stack import Stack
from envbuild.verification.inspected_stack import locked_frameworks
from envbuild.verification.levels import choose_default_level
from tests.unit.verification.observed import Seen, lock_of

MATLAB = lock_of(Stack({"matlab": "R2024b"}, "3.12", "12.2", None), {"six": "1.17.0"})


@pytest.fixture
def seen():
    found = Seen(MATLAB).set("matlab kernels", binaries=[]).set("matlab import", libraries=[])
    found.results = {name: r for name, r in found.results.items() if "gpu" not in r.facts}
    return found.end("matlab smoke", "skipped")


def test_it_stops_at_built_and_says_how_to_go_on(seen):
    certificate = seen.certificate()
    assert (certificate.status, certificate.level, certificate.serves) == ("passed", "built", None)
    assert seen.check("CUDA libraries").status == "skipped"
    assert any("MLM_LICENSE_FILE" in line for line in certificate.not_tested)
    assert (
        choose_default_level(
            locked_frameworks(MATLAB, load_shipped_matrix()), target_on_host=True, emulated=False
        )
        == "built"
    )
    assert "licence" in seen.check("level cpu", require=Level.CPU).detail


def test_a_gpu_outside_its_range_fails(seen):
    assert seen.check("matlab kernels", "5090").cause == "arch-unsupported"


def test_the_other_release_of_the_same_year_fails(seen):
    assert seen.set("matlab import", version="R2024a").check("import matlab").status == "failed"

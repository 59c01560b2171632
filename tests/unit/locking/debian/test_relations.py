import itertools
import random
import shutil
import subprocess

import pytest

from envbuild.locking.debian.relations import compare_versions

DPKG = shutil.which("dpkg")
ASCENDING = "1~~ 1~~a 1~ 1 1-1 1-1+b1 1a 1+b 1.0~rc1 1.0 1.9 1.10 1.10-2-1 2 1:0.1 10:0"


def test_versions_are_ordered_as_debian_policy_says():
    for older, newer in itertools.combinations(ASCENDING.split(), 2):
        assert compare_versions(older, newer) < 0 < compare_versions(newer, older)
    assert compare_versions("0:1.01-0", "1.1") == 0


@pytest.mark.skipif(not DPKG, reason="needs dpkg")
def test_random_versions_are_ordered_as_by_dpkg():
    generator = random.Random(1)
    for _ in range(60):
        left, right = ("1" + "".join(generator.choices("001.~+aZ", k=3)) for _ in range(2))
        order = compare_versions(left, right)
        relation = "eq" if order == 0 else "lt" if order < 0 else "gt"
        subprocess.run([DPKG, "--compare-versions", left, relation, right], check=True)

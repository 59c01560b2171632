"""Step 4: a framework that quietly computes on the CPU gets no certificate for the GPU."""

import shutil

import pytest

from tests.gpu.commands import PROGRAMS, failed_checks
from tests.gpu.programs.planted_fallback import PLANTS

pytestmark = pytest.mark.gpu


def test_a_planted_fallback_to_the_cpu_fails(gpus, frameworks, shell, python):
    (plant := shell.folder / "plant").mkdir()
    shutil.copy(PROGRAMS / "planted_fallback.py", plant / "sitecustomize.py")
    search_path = ":".join(filter(None, [str(plant), shell.env.get("PYTHONPATH")]))
    planted = shell.with_env(PYTHONPATH=search_path)
    certificate = planted.verify("--local", "--python-path", python, "--require", "gpu")

    names = sorted(set(PLANTS) & set(certificate["stack"]["frameworks"]))
    if not names:
        pytest.skip(f"there is no GPU build of {' or '.join(PLANTS)} to plant it in")
    assert certificate["status"] == "failed"
    assert certificate["level"] != "gpu"
    failures = failed_checks(certificate)
    for name in names:
        for workload in ("matmul", "conv"):
            detail = failures.get(f"{name} {workload}", "it did not fail")
            assert "fell back to the CPU" in detail, f"{name} {workload}: {detail}"

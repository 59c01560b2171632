"""Real conda environments with GPU packages. Each image takes several GB."""

import pytest

from tests.support.marks import large
from tests.support.user import check, failures

pytestmark = [large, pytest.mark.parametrize("user", ["docker"], indirect=True)]

A100 = ("--gpu", "A100", "--driver", "580")
MPI = """
from mpi4py import MPI
total = MPI.COMM_WORLD.allreduce(MPI.COMM_WORLD.rank + 1)
print(total, end="", flush=True)
"""
# Two particles on a stretched spring must move towards each other.
OPENMM = """
import openmm, torch
from rdkit import Chem
system = openmm.System()
bond = openmm.HarmonicBondForce()
bond.addBond(system.addParticle(12), system.addParticle(12), 0.15, 1000)
system.addForce(bond)
integrator = openmm.VerletIntegrator(0.001)
context = openmm.Context(system, integrator, openmm.Platform.getPlatformByName("CPU"))
context.setPositions([(0, 0, 0), (0.2, 0, 0)])
integrator.step(100)
first, second = context.getState(getPositions=True).getPositions()
print(second.x - first.x, Chem.MolFromSmiles("CCO").GetNumAtoms())
"""


def make(user, folder, dependencies):
    (folder / "environment.yml").write_text(
        f"channels: [conda-forge]\ndependencies: {dependencies}"
    )
    made = user.json("make", "-r", folder / "environment.yml", *A100)
    assert (made["level"], failures(made)) == ("cpu", {})
    return made["image"]["ref"], made


def test_condas_cuda_build_of_pytorch_reaches_cpu(user, tmp_path, no_gpu):
    image, certificate = make(user, tmp_path, "[pytorch-gpu]")
    assert "sm_80" in check(certificate, "torch kernels")["detail"]
    assert check(certificate, "CUDA libraries")["status"] == "passed"
    assert "with the lock's versions" in check(certificate, "CUDA libraries")["detail"]
    assert check(certificate, "library kernels")["status"] == "passed"
    source = "import glob; print(len(glob.glob('/opt/env/conda-meta/pytorch-2*cuda*')))"
    assert user.python(image, source) == "1"
    user("prune", image)


def test_mpi_and_openmm_work_beside_a_wheel_of_torch(user, tmp_path, no_gpu):
    dependencies = "[openmm, rdkit, ffmpeg, mpi4py, openmpi, pip, {pip: [torch]}]"
    image, certificate = make(user, tmp_path, dependencies)
    assert check(certificate, "import mpi4py")["detail"] == "mpi4py.MPI"
    assert "ffmpeg" in check(certificate, "import ffmpeg")["detail"]

    plain_run = ("run", "--rm", "--network=none", "--user=1000", image)
    mpirun = ("mpirun", "--oversubscribe", "-n", "2", "python", "-c", MPI)
    assert user.engine(*plain_run, *mpirun) == "33"
    distance, atoms = user.python(image, OPENMM).split()
    # 0.15 + 0.05 cos(wt), where w = sqrt(1000 / 6) and t = 0.1.
    assert (float(distance), atoms) == (pytest.approx(0.1638, abs=0.001), "3")
    user("prune", image)

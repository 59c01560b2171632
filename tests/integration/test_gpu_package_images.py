"""Images of real GPU packages, built and verified with no GPU."""

import pytest

from tests.support.marks import large
from tests.support.user import failures

pytestmark = pytest.mark.usefixtures("no_gpu")


@pytest.mark.parametrize(
    ("requirements", "gpu", "level", "evidence", "wrong_gpu", "at_fault"),
    [
        pytest.param(
            ["numba-cuda"], "T4", "audited", {"numba-cuda": "compiled"}, "K80", "numba-cuda",
            id="numba-cuda",
        ),
        pytest.param(
            ["faster-whisper"], "RTX 3060", "cpu", {"ctranslate2": "cpu"}, "K80", "ctranslate2",
            id="faster-whisper", marks=large,
        ),
        pytest.param(
            ["cudf", "numba-cuda"], "T4", "audited", {"cudf": "audited", "numba-cuda": "compiled"},
            "P100", "libcudf", id="cudf", marks=large,
        ),
        pytest.param(
            ["vllm"], "L4", "audited", {"vllm": "audited", "triton": "compiled"}, "GTX 1080 Ti",
            "vllm", id="vllm", marks=large,
        ),
    ],
)  # fmt: skip
def test_an_image_passes_for_its_gpu_and_names_the_package_that_fails_on_another(
    docker, requirements, gpu, level, evidence, wrong_gpu, at_fault
):
    made = docker.json("make", *requirements, "--gpu", gpu, "--python", "3.12")
    image = made["image"]["ref"]
    try:
        refused = docker.json("verify", image, "--gpu", wrong_gpu, code=1)
    finally:
        docker("prune", image)

    found = {without_cuda(row["name"]): row["evidence"] for row in made["packages"]}
    assert (made["level"], made["host"]["gpu"]) == (level, None)
    assert evidence.items() <= found.items()
    assert made["target"]["machines"][0]["compute_capability"] in served(made)

    causes = {(without_cuda(name.split()[0]), cause) for name, cause in failures(refused).items()}
    assert (at_fault, "arch-unsupported") in causes
    assert refused["target"]["machines"][0]["compute_capability"] not in served(refused)


def without_cuda(distribution):
    return distribution.removesuffix("-cu12").removesuffix("-cu13")


def served(certificate):
    return certificate["serves"]["compute_capabilities"]

import json

import pytest

from envbuild.certification.run.gpu_scheduling import gpu_matches_target
from envbuild.matrix.tables import load_shipped_matrix
from envbuild.model.target import Machine
from envbuild.nvidia.gpus import parse_gpu
from envbuild.nvidia.machines import parse_machine
from envbuild.verification.gpu_choice import is_same_gpu_model

H100_SXM = ["H100 80GB HBM3", "H100 80GB HBM3 MIG 1g.10gb"]
A100_40, A100_80 = (
    ["A100-SXM4-40GB", "A100-PCIE-40GB", "A100-SXM4-40GB MIG 3g.20gb"],
    ["A100-SXM4-80GB", "A100 80GB PCIe"],
)
# What a user types, and every name in this table, as a driver reports it, that it should match.
MATCHES = {
    "H100": [*H100_SXM, "H100 PCIe", "H100 NVL", "H100L-94C"],
    "h100 sxm5": H100_SXM,
    "H100 80GB": [*H100_SXM, "H100 PCIe"],
    "H100 PCIe 80GB": ["H100 PCIe"],
    "H100 NVL": ["H100 NVL"],
    "NVIDIA H100 80GB HBM3 MIG 3g.40gb": H100_SXM,
    "H800": ["H800", "H800 PCIe", "H800 MIG 1g.10gb"],
    "H200": ["H200", "H200 NVL"],
    "H200 SXM": ["H200"],
    "H20": ["H20", "H20-3e"],
    "A100": [*A100_40, *A100_80, "GRID A100D-80C"],
    "A100 40GB": A100_40,
    "A100 80G": A100_80,
    "A800": ["A800-SXM4-80GB"],
    "A30": ["A30", "A30 MIG 1g.6gb"],
    "A10": ["A10", "A10-24Q"],
    "A10G": ["A10G"],
    "L4": ["L4"],
    "L40": ["L40"],
    "L40S": ["L40S"],
    "T4": ["Tesla T4", "GRID T4-8Q"],
    "V100": ["Tesla V100-SXM2-16GB", "Tesla V100-PCIE-32GB"],
    "Tesla V100-SXM2...": ["Tesla V100-SXM2-16GB"],
    "V100S": ["Tesla V100S-PCIE-32GB"],
    "K40": ["Tesla K40m"],
    "T1000": ["T1000", "T1000 8GB"],
    "T1000 8GB": ["T1000 8GB"],
    "Quadro T1000": ["Quadro T1000"],
    "RTX 3090 24GB": ["GeForce RTX 3090"],
    "3090ti": ["GeForce RTX 3090 Ti"],
    "RTX 4090": ["GeForce RTX 4090"],
    "RTX 4090 D": ["GeForce RTX 4090 D"],
    "RTX 4090 mobile": ["GeForce RTX 4090 Laptop GPU"],
    "RTX 4050": ["GeForce RTX 4050 Laptop GPU"],
    "RTX A4000": ["RTX A4000"],
    "RTX A4000H": ["RTX A4000H"],
    "RTX PRO 6000": ["RTX PRO 6000 Blackwell Server Edition"],
    "B200": ["B200"],
    "B300": ["B300 SXM6 AC"],
}
REPORTED = sorted({name for names in MATCHES.values() for name in names})


def reported(name):
    return Machine(name, parse_gpu(name, load_shipped_matrix()).capability, "580.65.06")


@pytest.mark.parametrize("typed", MATCHES)
def test_a_name_matches_its_models_and_no_others(typed):
    matrix = load_shipped_matrix()
    wanted = parse_machine(typed, None, matrix)
    found = [name for name in REPORTED if is_same_gpu_model(wanted, reported(name), matrix)]
    assert found == sorted(MATCHES[typed])


def test_a_cell_for_an_h100_is_given_a_real_one():
    matrix = load_shipped_matrix()
    target = parse_machine("H100", "580", matrix)
    assert gpu_matches_target(reported("H100 80GB HBM3"), target, matrix)
    assert not gpu_matches_target(reported("H200"), target, matrix)


def test_every_known_name_matches_itself_and_its_mig_instances():
    matrix = load_shipped_matrix()
    for model in matrix.gpus:
        wanted = Machine(model.name, model.capability)
        for name in (model.name, f"NVIDIA {model.name} MIG 1g.10gb"):
            assert is_same_gpu_model(wanted, Machine(name, model.capability), matrix), name


def test_the_names_in_public_pastes_match_their_own_gpus(shared_cases):
    matrix = load_shipped_matrix()
    for line in (shared_cases / "hosts.jsonl").read_text().splitlines():
        for gpu in json.loads(line)["gpus"]:
            if gpu["compute_capability"]:
                wanted = parse_machine(gpu["name"], None, matrix)
                # The driver has the rest of a name that the table cut short.
                actual = Machine(gpu["name"].replace("...", "rest"), gpu["compute_capability"])
                assert is_same_gpu_model(wanted, actual, matrix), gpu["name"]

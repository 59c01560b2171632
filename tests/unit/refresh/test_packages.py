import json
from pathlib import Path

import pytest

from envbuild.indexes.settings import Sources
from envbuild.matrix.tables import Matrix, load_matrix, load_shipped_matrix
from envbuild.matrix.user_overlay import overlay_path
from envbuild.model.request import Request
from envbuild.refresh.on_demand import refresh_for_request
from envbuild.util.progress import SILENT
from tests.support.cuda_wheels import add_cuda_wheel
from tests.unit.refresh.vendors import add_torch

SAMPLE = (Path(__file__).parents[2] / "samples/overlay-2.json").read_text()


def add_vllm(index, requires=("torch==2.8.0", "numpy")):
    add_cuda_wheel(index, "vllm", "90.0.0", "sm_80 sm_90", requires=requires)


def test_a_new_release_is_judged_by_its_kernels_without_the_index(cli, index):
    add_vllm(index)
    assert cli("resolve", "vllm==90.0.0").code == 1
    assert "vllm 90.0.0, torch==2.8.0" in cli("refresh", "vllm").out
    assert json.loads(overlay_path().read_text()) == json.loads(SAMPLE)
    index.requests.clear()
    stack = cli("resolve", "vllm", "--gpu", "A100", "--json").json["stack"]
    assert (stack["packages"], stack["frameworks"]) == ({"vllm": "90.0.0"}, {"torch": "2.8.0"})
    assert "no kernels for the Tesla T4" in cli("resolve", "vllm==90.0.0", "--gpu", "T4").out
    assert index.requests == []


def test_a_refresh_of_a_framework_keeps_the_packages(cli, index):
    overlay_path().write_text(SAMPLE)
    add_torch(index, "90.0.0")
    cli("refresh", "torch")
    assert load_matrix().find_release("vllm", "90.0.0")


@pytest.mark.parametrize("damage", [("torch==2.8.0", "torch=="), ("90.0.0", "9.x")])
def test_a_damaged_row_is_ignored(damage):
    overlay_path().write_text(SAMPLE.replace(*damage))
    assert load_matrix() is load_shipped_matrix()


def test_a_requested_release_is_learnt_with_what_it_pins(index):
    add_vllm(index, ["torch==90.0.0", "xformers==90.1"])
    add_cuda_wheel(index, "xformers", "90.1", "sm_80")
    add_torch(index, "90.0.0")
    request = Request.parse(["vllm>=90"])
    matrix = refresh_for_request(request, Sources.discover(), SILENT, load_matrix())
    assert matrix.find_release("xformers", "90.1").binaries[0].targets == "sm_80"
    assert matrix.frameworks["torch"].builds[0].version == "90.0.0"


def test_a_known_release_needs_no_index(index):
    refresh_for_request(Request.parse(["vllm==0.9.1"]), Sources.discover(), SILENT, load_matrix())
    assert index.requests == []


def test_a_maintainer_gets_every_release_from_the_oldest_on(refresh, index, folder):
    (folder / "packages").mkdir()
    facts = 'schema = 1\nname = "fast"\noldest = "2"\nextras = ["all"]\nsource = "x"\n'
    (folder / "packages/fast.toml").write_text(facts)
    requires = ['fast[gpu]; extra == "all"', 'torch>=2; extra == "gpu"', 'jax; extra == "tpu"']
    for version in ("1.0", "2.0", "2.1rc1", "10.0"):
        add_cuda_wheel(index, "fast", version, "sm_80", requires=requires)
    assert len(refresh("fast")["packages"]["fast"]) == 2
    rows = Matrix(folder).package_releases("fast")
    assert [(row.version, row.cuda) for row in rows] == [("10.0", "12"), ("2.0", "12")]
    assert rows[0].requires == ('torch>=2; extra == "all"',)
    for version in ("11.0", "12.0", "13.0"):
        add_cuda_wheel(index, "fast", version, "sm_80")
    refresh("fast")
    path = folder / "packages/releases/fast.jsonl"
    complete = path.read_text()
    path.write_text("".join(complete.splitlines(keepends=True)[:-1]))
    refresh("fast")
    assert path.read_text() == complete

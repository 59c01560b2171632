import json
from pathlib import Path

import pytest

PLAN = '[matrix]\npython = ["3.8", "3.11", "3.12"]\ntorch = ["2.3", "2.8", "2.4", "2.9"]'
TARGETS = ["T4", "H100", "GTX 1080 Ti"]


def images(cells):
    return {json.dumps(cell["stack"]) for cell in cells.values() if cell["stack"]}


@pytest.mark.parametrize("count", [1, 2, 3, 7, 12])
def test_shards_cover_the_plan_once_and_split_its_images_evenly(cells, count):
    whole = cells(PLAN, targets=TARGETS)
    shards = [cells(PLAN, "--shard", f"{n + 1}/{count}", targets=TARGETS) for n in range(count)]
    assert sum(map(len, shards)) == len(whole)
    assert {name: cell for shard in shards for name, cell in shard.items()} == whole
    builds, sizes = [len(images(shard)) for shard in shards], list(map(len, shards))
    assert sum(builds) == len(images(whole)) == 10
    assert max(builds) - min(builds) <= 1
    assert max(sizes) - min(sizes) <= len(TARGETS)


def test_a_shard_keeps_to_one_cuda_where_it_can(cells):
    text = '[matrix]\npython = ["3.11", "3.12"]\ntorch = ["2.3", "2.8", "2.4", "2.9"]'
    shards = [cells(text, "--shard", f"{n}/2").values() for n in (1, 2)]
    assert [{cell["stack"]["cuda"] for cell in shard} for shard in shards] == [{"12.1"}, {"12.8"}]


def test_one_images_targets_are_spread(cells):
    shards = [cells("", "--image", "app", "--shard", f"{n}/3", targets=TARGETS) for n in (1, 2, 3)]
    assert list(map(len, shards)) == [1, 1, 1]


def test_the_github_matrix_names_the_cells_that_run_or_must_fail(cells, cli):
    text = '[matrix]\ntorch = "2.8"\n[[targets]]\ngpu = "K80"\ndriver = 470\nrequired = true'
    cells(text, targets=["T4", "GTX 1080 Ti"], code=1)
    reply = cli("certify", "--github-matrix")
    assert (reply.code, reply.out.count("\n")) == (0, 1)
    assert reply.json == {
        "include": [
            {"id": "torch2.8-k80-470", "stack": "torch 2.8", "gpu": "Tesla K80", "driver": "470"},
            {"id": "torch2.8-t4", "stack": "torch 2.8", "gpu": "Tesla T4", "driver": ""},
        ]
    }


def test_more_jobs_than_github_takes_are_refused(cli):
    Path("envbuild.toml").write_text(f"[matrix]\nsix = {list(range(257))}")
    reply = cli("certify", "--github-matrix")
    assert (reply.code, "--shard" in reply.err) == (2, True)

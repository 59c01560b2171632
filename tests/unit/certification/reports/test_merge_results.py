from datetime import UTC, datetime
from itertools import combinations, permutations

import pytest

from envbuild.certification.reports.baseline import compare_with_baseline
from envbuild.certification.reports.cell_text import list_facts, list_remarks
from envbuild.certification.reports.grid import lay_out_grid
from envbuild.certification.reports.merge_results import merge_runs
from envbuild.certification.reports.summary import format_baseline_changes, format_tally, judge_run
from envbuild.model.certificate import MachineEvidence
from envbuild.model.stack import Stack
from tests.support.cells import A100, LEVELS, T4, cell, certificate, one_of_each

PRECEDENCE = ("failed", *LEVELS, "error", "incompatible", "planned")


def test_the_weightier_answer_is_kept_in_either_order():
    for kept, lost in combinations(map(cell, PRECEDENCE), 2):
        assert merge_runs([[kept], [lost]]) == merge_runs([[lost], [kept]]) == [kept]


def test_ties_go_to_what_fails_the_run_and_then_to_the_latest():
    required = cell("incompatible", required=True)
    assert merge_runs([[cell("incompatible")], [required]]) == [required]
    early, late = (cell(finished=datetime(2026, month, 1, tzinfo=UTC)) for month in (9, 10))
    assert merge_runs([[early], [late], [cell()]]) == [late]


def test_different_plans_merge_alike_in_any_order():
    cells = one_of_each()
    runs = [cells[:5], cells[3:], [cell("gpu", "torch 2.9", worker="b"), cell(row="jax")]]
    first, *others = map(merge_runs, permutations(runs))
    assert others == [first] * 5
    assert len(first) == 9


@pytest.mark.parametrize(
    ("before", "now", "said"),
    [
        ("cpu", "failed", "newly broken (was cpu)"),
        ("built", "error", "newly broken (was built)"),
        ("gpu", "incompatible", "newly broken (was gpu)"),
        ("gpu", "cpu", "lower level (was gpu)"),
        ("error", "cpu", "fixed (was error)"),
        ("cpu", "gpu", ""),
        ("failed", "error", ""),
        ("cpu", "planned", ""),
        ("planned", "failed", ""),
    ],
)
def test_changes_since_a_baseline(before, now, said):
    assert "".join(map(str, compare_with_baseline([cell(now)], [cell(before)]).values())) == said


def test_a_cell_is_new_only_beside_a_baseline():
    assert (compare_with_baseline([cell()], []), format_baseline_changes([cell()], [])) == (
        {},
        None,
    )
    assert format_baseline_changes([cell()], [cell(row="jax")]) == (
        "Since the baseline: nothing newly broken, 1 new, 1 no longer planned"
    )


def test_the_tally():
    assert format_tally([*one_of_each(), cell("incompatible", required=True)]) == (
        "4 passed (1 gpu, 1 cpu, 1 audited, 1 built), 1 failed, 1 error, "
        "2 incompatible (1 required), 1 not run"
    )
    assert format_tally([cell(certificate=None)]) == "1 passed (1 no level)"
    assert (format_tally([]), judge_run([])) == ("no cells", "nothing passed")


def test_a_gpu_that_is_not_the_target_says_so():
    elsewhere = cell("gpu", target=A100, certificate=certificate("gpu", A100, gpu=T4))
    assert list_remarks(elsewhere)[:2] == ["on Tesla T4", "not the target"]
    assert "not shown to run" in dict(list_facts(elsewhere, None))["Evidence"]
    assert list_remarks(cell("cpu")) == ["1 warning"]


def test_a_cell_has_only_the_evidence_for_its_own_target():
    shared = certificate(
        "gpu", targets=(MachineEvidence(A100, "audited"), MachineEvidence(T4, "ran"))
    )
    assert "not the target" not in list_remarks(cell("gpu", target=T4, certificate=shared))
    assert "not the target" in list_remarks(cell("gpu", target=A100, certificate=shared))


def test_the_grid_shows_where_the_stacks_of_a_row_differ():
    older = Stack({"torch": "2.16.0"}, "3.15", "12.9", "9.28.1")
    cells = [cell(row="Python 3.15"), cell(row="Python 3.15", target=A100, stack=older)]
    columns, (row, other) = lay_out_grid([*cells, cell(row="jax", target=None)])
    assert [column.gpu for column in columns] == ["Tesla T4 (sm_75)", "A100 (sm_80)", "No target"]
    assert row.common_stack == "torch 2.16.0, cuDNN 9.28.1"
    assert [row.format_own_stack(one) for one in cells] == ["CUDA 13.2", "CUDA 12.9"]
    assert [len(slot) for slot in other.slots] == [0, 0, 1]

from junitparser import JUnitXml

from envbuild.certification.reports.formats import render_report
from tests.support.cells import cell, cell_with_text, one_of_each


def suite_of(cells, baseline=()):
    [suite] = JUnitXml.fromstring(render_report("junit", cells, baseline).encode())
    return suite


def test_each_cell_is_a_case_and_the_counts_agree():
    cells = [*one_of_each(), cell("incompatible", "jax", required=True)]
    suite = suite_of(cells)
    assert [case.name for case in suite] == [one.id for one in cells]
    results = ["".join(type(result).__name__ for result in case.result) for case in suite]
    assert results == ["", "", "", "", "Failure", "Error", "Skipped", "Error", "Failure"]
    stated = (suite.tests, suite.failures, suite.errors, suite.skipped, suite.time)
    suite.update_statistics()
    assert stated == (suite.tests, suite.failures, suite.errors, suite.skipped, suite.time)


def test_a_failure_holds_its_checks_output_and_commands():
    broken = cell("failed")
    [case] = suite_of([broken], [cell("gpu")])
    [failure] = case.result
    assert failure.message == "failed, newly broken (was gpu): unit tests: exit code 1"
    assert failure.type == "numpy-abi"
    for text in ("$ pytest -q tests/gpu", "ImportError", broken.command, broken.rebuild):
        assert text in failure.text


def test_a_pass_states_its_level_and_what_was_not_tested():
    [case] = suite_of([cell("audited")])
    assert "Level: audited" in case.system_out
    assert "Not tested: Running on a GPU" in case.system_out


def test_text_stays_text():
    [case] = suite_of([cell_with_text('</failure>]]>&amp;"\0\x1b[31m\r\x85\ud800\uffff\u202e é')])
    shown = r'</failure>]]>&amp;"\x00\x1b[31m\r\x85\ud800\uffff\u202e é'
    [failure] = case.result
    for text in (case.classname, failure.message, failure.text, case.system_out):
        assert shown in text


def test_a_log_cannot_attach_a_file():
    assert "[[ATTACHMENT|" not in render_report(
        "junit", [cell_with_text("[[ATTACHMENT|notes.txt]]")]
    )

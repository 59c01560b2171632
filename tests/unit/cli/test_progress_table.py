"""The progress of `certify`, in a log and on a terminal."""

import pytest

from envbuild.certification.run.build_job import StepEvent
from envbuild.cli.output import progress_table


def test_a_log_gets_a_line_for_each_step_and_none_for_its_details(capsys):
    with progress_table.run_progress_display(2) as progress:
        progress.show_step(StepEvent(("a", "b"), "Building", worker="node1"))
        progress.show_step(StepEvent(("a", "b"), "Building", "layer 2"))
        progress.show_step(StepEvent(("a", "b"), ""))
    assert capsys.readouterr().err == "a and 1 more: Building (on node1)\n"


@pytest.mark.parametrize(
    ("last_step", "counts"), [("Verifying", "2 running, 1 waiting"), ("", "1 running, 2 waiting")]
)
def test_a_terminal_gets_a_row_for_each_running_cell(monkeypatch, last_step, counts):
    monkeypatch.setattr(progress_table, "can_redraw_terminal", lambda: True)
    with progress_table.run_progress_display(3) as progress:
        progress.show_step(StepEvent(("a", "b"), "Building", "layer 2"))
        progress.show_step(StepEvent(("b",), last_step))
        console = progress.live.console
        with console.capture() as capture:
            console.print(progress.live.get_renderable())
    assert "Building: layer 2" in capture.get()
    assert counts in capture.get()

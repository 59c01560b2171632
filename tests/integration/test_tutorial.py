"""Run the tutorial's commands in order, and compare their output with the page."""

import re
import shlex
from dataclasses import replace
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/start/tutorial.md"
# A block of commands, and the block of output that may follow it directly.
STEP = re.compile(r"^```sh\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.MULTILINE | re.DOTALL)


def expected_exit_code(commands):
    comment = re.search(r"# exit code (\d+)", commands)
    return int(comment[1]) if comment else 0


def missing_lines(shown, output):
    """Return the page's lines that the output lacks. ``...`` matches any text."""
    # The width of the columns and the wrapping of lines depend on the terminal.
    output = " ".join(output.split())
    missing = []
    for line in shown.splitlines():
        parts = " ".join(line.split()).split("...")
        if not re.search(".*".join(map(re.escape, parts)), output):
            missing.append(line)
    return missing


def test_each_step_of_the_tutorial_prints_what_the_page_shows(no_gpu, docker, tmp_path):
    reader = replace(docker, folder=tmp_path)
    define_envbuild = f'envbuild() {{ {shlex.join(reader.program)} "$@"; }}\n'
    page = PAGE.read_text()
    steps = STEP.findall(page)
    assert len(steps) == page.count("```sh") > 0
    assert len([shown for _, shown in steps if shown]) == page.count("```text")

    missing = []
    for commands, shown in steps:
        code = expected_exit_code(commands)
        result = reader.run("bash", "-ec", define_envbuild + commands, code=code)
        output = result.stdout + result.stderr
        print(commands, output, sep="")  # pytest shows this if the test fails
        missing += missing_lines(shown, output)
    assert missing == []
    assert reader.engine("images", "--quiet", "tutorial") == ""

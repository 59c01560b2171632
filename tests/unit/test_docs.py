"""Check the manual's links, commands and reference pages against the code."""

import re
import shlex
import tomllib
from itertools import takewhile
from pathlib import Path

import pytest
from typer.main import get_command

import envbuild
from envbuild.cli.app import create_app
from scripts import cli_reference

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [README, ROOT / "CHANGELOG.md", *MANUAL]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def page_name(page):
    return page.relative_to(ROOT).as_posix()


def text_without_code(page):
    return CODE_BLOCK.sub("", page.read_text())


def heading_anchors(page):
    headings = re.findall(r"^#+ (.*)", text_without_code(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def link_exists(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in heading_anchors(target))


def envbuild_commands(page):
    """Yield the arguments of each envbuild command in a page's shell blocks."""
    for language, block in CODE_BLOCK.findall(page.read_text()):
        if language != "sh":
            continue
        for line in block.replace("\\\n", " ").splitlines():
            words = shlex.split(line, comments=True)
            for place, word in enumerate(words):
                if word in ("envbuild", ".venv/bin/envbuild"):
                    yield list(takewhile(lambda w: w not in ("&&", "|", ">>"), words[place + 1 :]))


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_each_link_leads_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", text_without_code(page))
    assert [link for link in links if not link_exists(page, link)] == []


def test_each_file_that_the_manual_names_exists():
    # These are not links, because the built site has only the files under docs/.
    folders = "benchmarks|envbuild|examples|matrices|scripts|templates|tests"
    missing = []
    for page in PAGES:
        for path in re.findall(rf"[` ]((?:{folders})/[\w./*-]*)", page.read_text()):
            if "NAME" not in path and not any(ROOT.glob(path)):
                missing.append((page_name(page), path))
    assert missing == []


def test_the_architecture_page_lists_the_packages_in_the_order_of_their_imports():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    layers = settings["tool"]["importlinter"]["contracts"][0]["layers"]
    page = (ROOT / "docs/development/architecture.md").read_text()
    section = page.partition("## Packages")[2].partition("\n## ")[0]
    first_column = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    documented = [re.findall(r"\w+", cell) for cell in first_column]
    assert documented == [re.findall(r"\w+", layer) for layer in layers]


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\((docs/[\w/-]+\.md)\)", README.read_text()))
    # The README takes the place of the site's front page.
    assert {page_name(page) for page in MANUAL} - {"docs/index.md"} == listed


def test_the_readme_has_the_test_command_that_ci_runs():
    [command] = re.findall(r"^python3 .*pytest$", README.read_text(), re.MULTILINE)
    assert command in (ROOT / ".ci/run").read_text()


def test_envbuild_takes_each_command():
    found = [command for page in PAGES for command in envbuild_commands(page)]
    assert len(found) > 50
    known = get_command(create_app()).commands
    for name, *arguments in found:
        known[name].make_context(name, [word for word in arguments if word != "$TLS"])


def test_the_command_reference_is_up_to_date():
    assert cli_reference.PAGE.read_text("utf-8") == cli_reference.render_page(), (
        "run python scripts/cli_reference.py"
    )


def test_the_command_reference_has_every_option_under_its_command():
    sections = cli_reference.PAGE.read_text("utf-8").split("\n## ")[1:]
    commands = get_command(create_app()).commands
    for (name, command), section in zip(commands.items(), sections, strict=True):
        assert section.startswith(f"`envbuild {name}`")
        expected = set()
        for parameter in command.params:
            if parameter.param_type_name == "option" and not parameter.hidden:
                expected.update(parameter.opts)
        first_column = " ".join(re.findall(r"^\| (.*?) \|", section, re.MULTILINE))
        assert expected <= set(re.findall(r"`(-[\w-]+)", first_column))


def test_the_reference_has_every_public_name():
    page = (ROOT / "docs/reference/python-api.md").read_text()
    assert set(envbuild.__all__) <= set(re.findall(r"`(\w+)", page))


def test_the_reference_has_every_environment_variable():
    variable = re.compile(r"\bENVBUILD_[A-Z_]+")
    used = set()
    for module in ROOT.glob("envbuild/**/*.py"):
        used.update(re.findall(f'"({variable.pattern})"', module.read_text("utf-8")))
    used.update(variable.findall((ROOT / "templates/installers/activate.sh").read_text()))
    page = (ROOT / "docs/reference/environment-variables.md").read_text()
    assert set(variable.findall(page)) == used

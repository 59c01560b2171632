"""Option groups reach a command as typed values, and every option has help."""

from dataclasses import dataclass, fields
from typing import Annotated

import pytest
import typer
from typer import Option
from typer.main import get_command

from envbuild.cli.app import create_app
from envbuild.cli.options.groups import expand_option_groups
from envbuild.cli.options.request_options import RequestOptions
from envbuild.model.request import Request

COMMANDS = get_command(create_app()).commands


@dataclass(frozen=True)
class Inner:
    size: Annotated[int, Option("--size", help="First help.")] = 1
    name: Annotated[str, Option("--name")] = "none"


@dataclass(frozen=True, kw_only=True)
class Outer:
    fast: Annotated[bool, Option("--fast")] = False
    inner: Inner


@dataclass(frozen=True)
class Repeated:
    size: Annotated[int, Option("--size", help="Second help.")] = 1


def parse_with(function):
    app = typer.Typer(add_completion=False)
    app.command()(expand_option_groups(function))
    return get_command(app)


def test_nested_groups_arrive_as_values():
    def command(outer: Outer, json: Annotated[bool, Option("--json")] = False):
        return outer, json

    received = parse_with(command)(["--size", "3", "--json"], standalone_mode=False)
    assert received == (Outer(fast=False, inner=Inner(3, "none")), True)


def test_an_option_that_is_declared_again_moves_and_fills_both_groups():
    def command(outer: Outer, repeated: Repeated):
        return outer.inner.size, repeated.size

    parser = parse_with(command)
    assert [option.name for option in parser.params] == ["fast", "name", "size"]
    assert parser.params[-1].help == "Second help."
    assert parser(["--size", "3"], standalone_mode=False) == (3, 3)


def test_every_request_option_is_a_field_of_the_request_or_is_handled_by_name():
    """A misspelt field would be accepted on the command line, and then be ignored."""
    handled = {"files", "editable", "project", "no_project", "target", "platform", "indexes"}
    names = {field.name for field in fields(RequestOptions)}
    assert names - set(Request.__struct_fields__) == handled


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_and_option_has_a_sentence_of_help(name):
    command = COMMANDS[name]
    texts = [command.help, *(option.help for option in command.params if not option.hidden)]
    for text in texts:
        assert text[0].isupper(), text
        assert text.endswith("."), text
        assert len(text.split()) >= 5, text

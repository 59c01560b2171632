"""Let a command declare its options in reusable groups, each of which is a frozen dataclass.

Typer needs one function parameter for each option. A command here can instead take a parameter
whose type is a dataclass, and gets all of that group's options in one typed value::

    @dataclass(frozen=True)
    class ColourOptions:
        colour: Annotated[bool, Option("--colour")] = False

    def show(colours: ColourOptions) -> int: ...

Groups can contain groups. ``--help`` lists the options in the order in which they are declared.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any


def expand_option_groups(command: Callable[..., int]) -> Callable[..., int]:
    """Wrap a command so that Typer sees one parameter for each option in the command's groups.

    The wrapper collects the parsed values into the group dataclasses, and calls the command.
    """

    def run_command(**values: object) -> int:
        exit_code: int = _call_with_groups(command, values)
        return exit_code

    parameters: dict[str, inspect.Parameter] = {}
    for option in _list_options(command):
        # A later group can declare an option again, to change its help text and its position.
        parameters.pop(option.name, None)
        parameters[option.name] = option.replace(kind=option.KEYWORD_ONLY)
    run_command.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
    run_command.__annotations__ = {name: each.annotation for name, each in parameters.items()}
    return run_command


def _list_options(command_or_group: Callable[..., Any]) -> Iterator[inspect.Parameter]:
    """Yield the parameters of a command function or of a dataclass of options, in order.

    A parameter whose type is itself such a dataclass is replaced by that dataclass's options.
    """
    for parameter in inspect.signature(command_or_group).parameters.values():
        if _is_group(parameter):
            yield from _list_options(parameter.annotation)
        else:
            yield parameter


def _call_with_groups(command_or_group: Callable[..., Any], values: Mapping[str, object]) -> Any:
    """Call a command function or construct a dataclass of options, from the parsed options.

    ``values`` maps each option's name to its value. A parameter whose type is a dataclass is
    constructed in the same way.
    """
    arguments = {}
    for name, parameter in inspect.signature(command_or_group).parameters.items():
        if _is_group(parameter):
            arguments[name] = _call_with_groups(parameter.annotation, values)
        else:
            arguments[name] = values[name]
    return command_or_group(**arguments)


def _is_group(parameter: inspect.Parameter) -> bool:
    return isinstance(parameter.annotation, type) and is_dataclass(parameter.annotation)

"""The commands that envbuild suggests."""

import shlex
from typing import Any

from msgspec import structs
from packaging.requirements import Requirement

from envbuild.compatibility.device_extras import ordinary_extras
from envbuild.compatibility.overrides import subject
from envbuild.compatibility.requested_frameworks import owner
from envbuild.compatibility.resolver import resolve
from envbuild.compatibility.rules import judge_machine
from envbuild.matrix.versions import version
from envbuild.model.request import Request
from envbuild.model.stack import Stack
from envbuild.model.target import Target

_MAX_SHOWN = 8


def make_command(
    stack: Stack,
    request: Request,
    target: Target,
    vendor: bool,
    *,
    compat: bool = False,
    sources: str = "",
    project: Request | None = None,
) -> str:
    """The shortest command that gives this stack, with the rest of what was asked for.

    ``sources`` has the flags that say where packages come from. ``project`` is what the project
    file asks for, if the command will read one. Where that rules the stack out, the command gets
    ``--no-project``.
    """
    asked = [Requirement(text) for text in request.requirements]
    words = [
        f"{_with_extras(name, asked)}=={release}" for name, release in stack.frameworks.items()
    ]
    # Companions get no version, so that they follow the framework to its other release.
    companions = (i.name for i in asked if (f := owner(i.name)) and i.name in f.companions)
    words += [_with_extras(name, asked) for name in dict.fromkeys(companions)]

    def stack_of(requirements: list[str], pins: dict[str, Any]) -> Stack | None:
        parsed = Request.parse(requirements, cuda_compat=compat, **pins)
        if project:
            parsed = _on_top_of(project, parsed)
        return resolve(parsed, target, vendor=vendor).stack

    pins: dict[str, str | None] = {}
    for name in ("cuda", "cudnn", "python"):
        if not words or getattr(stack_of(words, pins), name, None) != getattr(stack, name):
            pins[name] = getattr(stack, name)
    if project and stack_of(words, pins) != stack:
        alone = f"{sources} --no-project"
        return make_command(stack, request, target, vendor, compat=compat, sources=alone)
    asked = [item for item in asked if not (project and str(item) in project.requirements)]
    others = [str(item) for item in asked if not owner(item.name)]
    carried = len(others) <= _MAX_SHOWN and not any(item.url for item in asked)
    carried = carried and stack_of(words + others, pins) == stack
    words += others if carried else []
    words += [word for name, value in pins.items() if value for word in (f"--{name}", value)]
    words += [word for package in request.apt for word in ("--apt", package)]
    words += ["--devel"] if request.devel else []
    words += [word for pair in request.build_env for word in ("--build-env", "=".join(pair))]
    words += [word for name in request.build_network for word in ("--build-network", name)]
    words += ["--cuda-compat"] if compat else []
    reminder = "  # and your other packages" if others and not carried else ""
    return f"envbuild make {shlex.join(words)}{target_flags(target)}{sources}{reminder}"


def _with_extras(name: str, asked: list[Requirement]) -> str:
    """Return a package's name with the extras that were asked of it, but those for a device."""
    extras = {extra for item in asked if subject(item.name) == name for extra in item.extras}
    kept = ",".join(sorted(ordinary_extras(extras)))
    return f"{name}[{kept}]" if kept else name


def _on_top_of(project: Request, typed: Request) -> Request:
    """Return what a suggested command asks for once it has read the project file."""
    named = {subject(Requirement(text).name) for text in typed.requirements}

    def others(texts: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(text for text in texts if subject(Requirement(text).name) not in named)

    return structs.replace(
        project,
        requirements=(*others(project.requirements), *typed.requirements),
        overrides=others(project.overrides),
        python=typed.python or project.python,
        cuda=typed.cuda or project.cuda,
        cudnn=typed.cudnn or project.cudnn,
        cuda_compat=typed.cuda_compat,
    )


def target_flags(target: Target) -> str:
    """The flags that name a target again, for a command that we suggest."""
    if target.origin != "given":
        return ""
    words = [word for machine in target.machines if machine.gpu for word in ("--gpu", machine.gpu)]
    # There is one --driver for all GPUs. The oldest is the one that limits the stack.
    oldest = min((m.driver for m in target.machines if m.driver), key=version, default=None)
    if oldest and (
        all(machine.driver == oldest for machine in target.machines)
        or not any(
            judge_machine(structs.replace(m, driver=oldest)).problems for m in target.machines
        )
    ):
        words += ["--driver", oldest]
    return " " + shlex.join(words) if words else ""

"""The options that several commands share."""

import inspect
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

_WHAT = "What goes in"
_WHERE = "Where it must run"
_FROM = "Where packages come from"


class LevelName(StrEnum):
    built = "built"
    audited = "audited"
    cpu = "cpu"
    gpu = "gpu"


class WorkloadSet(StrEnum):
    quick = "quick"
    full = "full"


def _complete_gpu(incomplete: str) -> list[str]:
    from envbuild.matrix.tables import GLOBAL

    # Without spaces, which read the same and need no quotes in any shell.
    names = (gpu.name.removeprefix("GeForce ").removeprefix("Tesla ") for gpu in GLOBAL.gpus)
    words = {name.replace(" ", "") for name in names if "(" not in name and "/" not in name}
    start = incomplete.lower()
    return sorted(incomplete + w[len(start) :] for w in words if w.lower().startswith(start))


def complete_framework(incomplete: str) -> list[str]:
    from envbuild.matrix.tables import GLOBAL

    return [name for name in GLOBAL.frameworks if name.startswith(incomplete)]


Requirements = Annotated[
    list[str] | None,
    Argument(
        metavar="[REQUIREMENT]...",
        help="As pip takes them: torch, torch==2.7.1, transformers.",
        autocompletion=complete_framework,
        show_default=False,
    ),
]
Files = Annotated[
    list[Path] | None,
    Option(
        "--requirement",
        "-r",
        metavar="FILE",
        help="A requirements.txt, pyproject.toml or environment.yml. Repeatable.",
        rich_help_panel=_WHAT,
    ),
]
Overrides = Annotated[
    list[str] | None,
    Option(
        "--override",
        metavar="REQUIREMENT",
        help="Replace a pin that a file or a package makes. Repeatable.",
        rich_help_panel=_WHAT,
    ),
]
_EDITABLE = "A folder to install so that `run` sees its edits. Repeatable."
Editables = Annotated[
    list[str] | None,
    Option("--editable", "-e", metavar="PATH", help=_EDITABLE, rich_help_panel=_WHAT),
]
_LongEditables = Annotated[
    list[str] | None, Option("--editable", metavar="PATH", help=_EDITABLE, rich_help_panel=_WHAT)
]
Devel = Annotated[
    bool,
    Option("--devel", help="Keep nvcc and the headers in the image.", rich_help_panel=_WHAT),
]
BuildEnv = Annotated[
    list[str] | None,
    Option(
        "--build-env",
        metavar="NAME=VALUE",
        help="A variable for what is built from source. Repeatable.",
        rich_help_panel=_WHAT,
    ),
]
BuildNetwork = Annotated[
    list[str] | None,
    Option(
        "--build-network",
        metavar="PACKAGE",
        help="Let this package's build download what the lock does not cover. Repeatable.",
        rich_help_panel=_WHAT,
    ),
]
Python = Annotated[
    str | None, Option("--python", metavar="3.12", help="Pin Python.", rich_help_panel=_WHAT)
]
Cuda = Annotated[
    str | None, Option("--cuda", metavar="12.6", help="Pin CUDA.", rich_help_panel=_WHAT)
]
Cudnn = Annotated[
    str | None, Option("--cudnn", metavar="9", help="Pin cuDNN.", rich_help_panel=_WHAT)
]
Apt = Annotated[
    list[str] | None,
    Option("--apt", metavar="PACKAGE", help="A Debian package. Repeatable.", rich_help_panel=_WHAT),
]
Base = Annotated[
    str | None, Option("--base", metavar="IMAGE", help="Your own base.", rich_help_panel=_WHAT)
]
AsOf = Annotated[
    str | None,
    Option("--as-of", metavar="2021-06-01", help="Only what existed then.", rich_help_panel=_WHAT),
]
Project = Annotated[
    Path | None,
    Option(
        "--project",
        metavar="FILE",
        help="The project file. Default: ./envbuild.toml, if there is one.",
        rich_help_panel=_WHAT,
    ),
]
NoProject = Annotated[
    bool, Option("--no-project", help="Do not read ./envbuild.toml.", rich_help_panel=_WHAT)
]
Include = Annotated[
    list[Path] | None,
    Option(
        "--include",
        metavar="FILE",
        help="Take this file along although .gitignore or .dockerignore excludes it. Repeatable.",
        rich_help_panel=_WHAT,
    ),
]
LockFile = Annotated[
    Path | None,
    Option("--lock", metavar="FILE", help="Use exactly this lock.", rich_help_panel=_WHAT),
]
Upgrade = Annotated[
    bool,
    Option(
        "--upgrade", help="Lock afresh, not as the same request did before.", rich_help_panel=_WHAT
    ),
]
Gpus = Annotated[
    list[str] | None,
    Option(
        "--gpu",
        metavar="GPU",
        help="A name (T4, rtx4090) or a capability (8.6). Repeatable. Default: this machine's.",
        autocompletion=_complete_gpu,
        rich_help_panel=_WHERE,
    ),
]
Driver = Annotated[
    str | None,
    Option(
        "--driver",
        metavar="535",
        help="The driver's version. Default: the newest for the GPU.",
        rich_help_panel=_WHERE,
    ),
]
Host = Annotated[
    Path | None,
    Option(
        "--host",
        metavar="FILE",
        help="GPUs and driver from pasted nvidia-smi output or the like; - is standard input.",
        rich_help_panel=_WHERE,
    ),
]
CudaCompat = Annotated[
    bool,
    Option(
        "--cuda-compat",
        help="Allow NVIDIA's forward compatibility, for data-centre GPUs on a frozen driver.",
        rich_help_panel=_WHERE,
    ),
]
Platform = Annotated[
    str | None,
    Option(
        "--platform", metavar="linux/amd64", help="The only one so far.", rich_help_panel=_WHERE
    ),
]
IndexUrl = Annotated[
    str | None, Option("--index-url", "-i", metavar="URL", help="As in pip.", rich_help_panel=_FROM)
]
ExtraIndexUrls = Annotated[
    list[str] | None,
    Option("--extra-index-url", metavar="URL", help="As in pip.", rich_help_panel=_FROM),
]
FindLinks = Annotated[
    list[str] | None,
    Option("--find-links", "-f", metavar="PLACE", help="As in pip.", rich_help_panel=_FROM),
]
TorchIndex = Annotated[
    str | None,
    Option(
        "--torch-index",
        metavar="URL",
        help="A mirror of PyTorch's own index.",
        rich_help_panel=_FROM,
    ),
]
MirrorsOnly = Annotated[
    bool,
    Option(
        "--mirrors-only",
        help="Use only the sources that pip, conda and apt are set up for.",
        rich_help_panel=_FROM,
    ),
]
Engine = Annotated[
    str | None,
    Option("--engine", metavar="NAME", help="auto (the default), docker, podman or embedded."),
]
Require = Annotated[
    LevelName | None,
    Option(
        "--require",
        case_sensitive=False,
        help="Fail below this level. Default: the highest within reach here.",
    ),
]
Workloads = Annotated[
    WorkloadSet,
    Option(
        "--workloads", case_sensitive=False, help="full adds the slow ones, such as torch.compile."
    ),
]
UseGpus = Annotated[
    str | None,
    Option(
        "--gpus",
        metavar="WHICH",
        help="Which GPUs here to use: all, none, a count, or device=0,2. "
        "Default: CUDA_VISIBLE_DEVICES, or all.",
    ),
]
IgnoreLock = Annotated[
    bool, Option("--ignore-lock", help="For an image that adds to one of envbuild's.")
]
Image = Annotated[str, Argument(metavar="IMAGE", help="An image's name or id.", show_default=False)]
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]


def _wish(
    requirements: Requirements = None,
    files: Files = None,
    editable: Editables = None,
    override: Overrides = None,
    python: Python = None,
    cuda: Cuda = None,
    cudnn: Cudnn = None,
    apt: Apt = None,
    base: Base = None,
    as_of: AsOf = None,
    devel: Devel = False,
    build_env: BuildEnv = None,
    build_network: BuildNetwork = None,
    include: Include = None,
    project: Project = None,
    no_project: NoProject = False,
    gpu: Gpus = None,
    driver: Driver = None,
    host: Host = None,
    cuda_compat: CudaCompat = False,
    platform: Platform = None,
    index_url: IndexUrl = None,
    extra_index_url: ExtraIndexUrls = None,
    find_links: FindLinks = None,
    torch_index: TorchIndex = None,
    mirrors_only: MirrorsOnly = False,
) -> None:
    """The parameters that say what is wanted, and where it must run."""


Flags = dict[str, Any]
Command = Callable[..., int]


def takes(group: Callable[..., None]) -> Callable[[Command], Command]:
    """Give a command the group's parameters, and hand all values to it as its first argument."""
    shared = inspect.signature(group).parameters

    def decorate(command: Command) -> Command:
        own = list(inspect.signature(command).parameters.values())[1:]
        # A command may declare one of the group's parameters again, with its own help.
        inherited = [p for p in shared.values() if all(p.name != mine.name for mine in own)]

        def wrapper(**values: Any) -> int:
            return command(values, **{parameter.name: values[parameter.name] for parameter in own})

        parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*inherited, *own)]
        if any(p.name == "env" for p in own):
            # There -e sets a variable, as in Docker.
            parameters = [
                p.replace(annotation=_LongEditables) if p.name == "editable" else p
                for p in parameters
            ]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        wrapper.__name__, wrapper.__doc__ = command.__name__, command.__doc__
        return wrapper

    return decorate


takes_wish = takes(_wish)

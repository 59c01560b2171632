"""The options of ``make``, ``resolve``, ``render`` and ``repro`` that say what an image holds.

To add an option, add a field to :class:`RequestOptions`. Then add a field with the same name to
:class:`~envbuild.model.request.Request`, and a parameter with that name to ``Request.parse``. The
value is passed on by its name, so the code in between needs no change.
"""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from envbuild.cli.options.common import complete_framework
from envbuild.cli.options.indexes import IndexOptions
from envbuild.cli.options.target_options import CudaCompatOption, PlatformOption, TargetOptions

if TYPE_CHECKING:
    from envbuild.inputs.arguments import BuildArguments
    from envbuild.model.request import Request

CONTENTS_PANEL = "Image contents"
EDITABLE_HELP = (
    "Install a local folder in editable mode, so that `envbuild run` sees changes to it without a "
    "rebuild. Repeatable."
)

IncludeOption = Annotated[
    list[Path] | None,
    Option(
        "--include",
        metavar="FILE",
        help="Copy this file even though .gitignore or .dockerignore excludes it. Use this for a "
        "file that a local package or one of the project's checks needs. Repeatable.",
        rich_help_panel=CONTENTS_PANEL,
    ),
]
UpgradeOption = Annotated[
    bool,
    Option(
        "--upgrade",
        help="Choose the package versions again. By default, envbuild keeps the versions in the "
        "project's lock, or those that were locked when the command first ran.",
        rich_help_panel=CONTENTS_PANEL,
    ),
]


@dataclass(frozen=True)
class LockOptions:
    """The options that choose between a lock file, the cached lock, and a newly created lock."""

    lock: Annotated[
        Path | None,
        Option(
            "--lock",
            metavar="FILE",
            help="Install exactly the packages in this envbuild lock file. It cannot be combined "
            "with requirements or version options.",
            rich_help_panel=CONTENTS_PANEL,
        ),
    ] = None
    locked: Annotated[
        bool,
        Option(
            "--locked",
            help="Exit with code 1 if the project's envbuild.lock is missing or cannot be used as "
            "it is. Use this in CI.",
            rich_help_panel=CONTENTS_PANEL,
        ),
    ] = False
    upgrade: UpgradeOption = False


@dataclass(frozen=True, kw_only=True)
class RequestOptions:
    """What an image holds, where it must run, and where its packages come from."""

    requirements: Annotated[
        list[str] | None,
        Argument(
            metavar="[REQUIREMENT]...",
            help="Python packages to install, written as for pip: torch, torch==2.7.1, a folder, "
            "or a URL. They are added to those in the project file. With none and no project "
            "file, the dependency files in the current folder are used.",
            autocompletion=complete_framework,
            show_default=False,
        ),
    ] = None
    files: Annotated[
        list[Path] | None,
        Option(
            "--requirement",
            "-r",
            metavar="FILE",
            help="A file that lists the dependencies, such as requirements.txt, "
            "pyproject.toml, uv.lock or environment.yml. Repeatable.",
            rich_help_panel=CONTENTS_PANEL,
        ),
    ] = None
    editable: Annotated[
        list[str] | None,
        Option(
            "--editable", "-e", metavar="PATH", help=EDITABLE_HELP, rich_help_panel=CONTENTS_PANEL
        ),
    ] = None
    conda: Annotated[
        list[str] | None,
        Option(
            "--conda",
            metavar="PACKAGE",
            help="Conda package to install, written as for conda: openmm, 'rdkit>=2024'. "
            "Repeatable.",
            rich_help_panel=CONTENTS_PANEL,
        ),
    ] = None
    channels: Annotated[
        list[str] | None,
        Option(
            "--channel",
            metavar="NAME",
            help="Conda channel to search, by name or URL. The first one has the highest priority. "
            "Default: conda-forge. Repeatable.",
            rich_help_panel=CONTENTS_PANEL,
        ),
    ] = None
    overrides: Annotated[
        list[str] | None,
        Option(
            "--override",
            metavar="REQUIREMENT",
            help="Requirement, like 'numpy<2', that replaces all other requirements for the same "
            "package, whether they come from a file or from another package. Repeatable.",
            rich_help_panel=CONTENTS_PANEL,
        ),
    ] = None
    python: Annotated[
        str | None,
        Option(
            "--python",
            metavar="VERSION",
            help="Python version to install, like 3.12. Default: chosen to suit the packages.",
            rich_help_panel=CONTENTS_PANEL,
        ),
    ] = None
    cuda: Annotated[
        str | None,
        Option(
            "--cuda",
            metavar="VERSION",
            help="CUDA version to install, like 12.6, or 12 for any 12.x. Default: chosen to suit "
            "the packages, the GPU and the driver. Alone, it gives an image with CUDA's libraries.",
            rich_help_panel=CONTENTS_PANEL,
        ),
    ] = None
    cudnn: Annotated[
        str | None,
        Option(
            "--cudnn",
            metavar="VERSION",
            help="Version of cuDNN to install, like 9 or 9.5. Default: chosen to suit the "
            "framework.",
            rich_help_panel=CONTENTS_PANEL,
        ),
    ] = None
    apt: Annotated[
        list[str] | None,
        Option(
            "--apt",
            metavar="PACKAGE",
            help="Debian package to install with apt, like ffmpeg. It is locked by version and "
            "hash, unless --base is given. Repeatable.",
            rich_help_panel=CONTENTS_PANEL,
        ),
    ] = None
    base: Annotated[
        str | None,
        Option(
            "--base",
            metavar="IMAGE",
            help="Base image to build on. It needs glibc, and either g++ or apt. Default: Debian "
            "12 slim.",
            rich_help_panel=CONTENTS_PANEL,
        ),
    ] = None
    as_of: Annotated[
        str | None,
        Option(
            "--as-of",
            metavar="DATE",
            help="Use only releases that were published on or before this date, like 2021-06-01.",
            rich_help_panel=CONTENTS_PANEL,
        ),
    ] = None
    devel: Annotated[
        bool,
        Option(
            "--devel",
            help="Keep the CUDA compiler (nvcc) and headers in the image, so that you can compile "
            "CUDA code in a container. With no framework, this gives a CUDA toolkit image.",
            rich_help_panel=CONTENTS_PANEL,
        ),
    ] = False
    no_binary: Annotated[
        list[str] | None,
        Option(
            "--no-binary",
            metavar="PACKAGE",
            help="Build this Python package from source, even if it has a wheel. Repeatable.",
            rich_help_panel=CONTENTS_PANEL,
        ),
    ] = None
    build_env: Annotated[
        list[str] | None,
        Option(
            "--build-env",
            metavar="NAME=VALUE",
            help="Environment variable to set while packages are built from source. It is stored "
            "in the lock, so it must not be a secret. Repeatable.",
            rich_help_panel=CONTENTS_PANEL,
        ),
    ] = None
    build_network: Annotated[
        list[str] | None,
        Option(
            "--build-network",
            metavar="PACKAGE",
            help="Let this package use the network while it is built from source. What it "
            "downloads is not locked. Repeatable.",
            rich_help_panel=CONTENTS_PANEL,
        ),
    ] = None
    include: IncludeOption = None
    project: Annotated[
        Path | None,
        Option(
            "--project",
            metavar="FILE",
            help="Project file to read requirements, targets and checks from. Default: "
            "./envbuild.toml, if it exists.",
            rich_help_panel=CONTENTS_PANEL,
        ),
    ] = None
    no_project: Annotated[
        bool,
        Option(
            "--no-project",
            help="Do not read ./envbuild.toml, ./envbuild.lock or any other file of the project.",
            rich_help_panel=CONTENTS_PANEL,
        ),
    ] = False
    target: TargetOptions
    cuda_compat: CudaCompatOption = False
    platform: PlatformOption = None
    indexes: IndexOptions

    def to_arguments(
        self, locking: LockOptions | None = None, from_env: str | None = None
    ) -> "BuildArguments":
        """Convert the options to ``BuildArguments``, which code outside the CLI uses.

        ``locking`` holds ``--lock`` and ``--upgrade``, and ``from_env`` is the value of
        ``--from-env``. They are passed separately because not every command has those options.
        """
        from envbuild.inputs.arguments import BuildArguments

        locking = locking or LockOptions()
        return BuildArguments(
            request=self._parse_request(),
            files=tuple(self.files or ()),
            include=tuple(self.include or ()),
            project=self.project,
            no_project=self.no_project,
            lock=locking.lock,
            locked=locking.locked,
            upgrade=locking.upgrade,
            from_env=from_env,
            target=self.target.to_arguments(self.platform),
            indexes=self.indexes.to_arguments(),
        )

    def _parse_request(self) -> "Request":
        """Build a ``Request``. Each option sets the ``Request`` field that has the same name."""
        from envbuild.model.request import Request

        values = {}
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name in Request.__struct_fields__ and value is not None:
                values[field.name] = value
        editable = [f"-e {folder}" for folder in self.editable or ()]
        values["requirements"] = [*(self.requirements or ()), *editable]
        return Request.parse(**values)

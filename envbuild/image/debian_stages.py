"""Write the Dockerfile's stages that download and install Debian packages, and their lists."""

import re

from envbuild.model.debian_file import DebianFile
from envbuild.model.image_names import IMAGE_NAME
from envbuild.model.lock import Lock
from envbuild.model.request import APT_PACKAGE
from envbuild.util.resources import data_path

_INSTALLERS = "/opt/envbuild-installers"
_SOURCES_SECRET = "--mount=type=secret,id=sources"
# A base image that the lock names gets this secret instead, which has no login for an index.
_APT_SECRET = "--mount=type=secret,id=apt,target=/run/secrets/sources"
_SYSTEM_DOWNLOADS = "/opt/envbuild-downloads-system"
_LAST_STAGE_COMMENT = "# A C++ compiler"

_LOCKED_DOWNLOADS = """\
FROM downloader AS fetch-{name}
RUN --mount=type=bind,source=layers/{name},target=/opt/envbuild-layer \\
    --mount=type=secret,id=sources --mount=type=secret,id=ca \\
    sh {installers}/download_debs.sh {folder} /opt/envbuild-layer/debian.txt

# Only the files, so that the image is the same wherever they came from.
FROM scratch AS download-{name}
COPY --from=fetch-{name} {folder} {folder}"""

_UNLOCKED_DOWNLOADS = """\
FROM base AS download-apt
RUN --mount=type=bind,from=downloader,source={installers},target={installers} \\
    {secret} --mount=type=secret,id=ca \\
    DOWNLOAD_TO={folder} sh {installers}/apt.sh {names}"""

_LOCKED_SYSTEM = """\
# Downloads: the locked Debian packages that the base image lacks, or has in another version.
{downloads}

# Debian's locked versions, and a C++ compiler, which torch.compile and Triton call at run time.
FROM ${{BASE}} AS base
USER root
RUN --mount=type=bind,from=installers,source={installers},target={installers} \\
    --mount=type=bind,from=download-system,source={folder},target=/opt/envbuild-downloads \\
    --mount=type=tmpfs,target=/run/secrets \\
    exec {installers}/python/bin/python -ISB {installers}/offline.py --keep-network \\
    sh {installers}/system.sh --downloaded"""


def render_base_stages(lock: Lock) -> str:
    """Return the stages in ``Dockerfile.base``, for the lock's base image or Debian packages."""
    text = data_path("Dockerfile.base").read_text("utf-8")
    # The first two lines only explain how to build that file on its own.
    stages = text.split("\n", 2)[2].strip()
    if lock.base:
        base = _check_value(lock.base, IMAGE_NAME)
        stages = stages.replace("ARG IMAGE_BASE=${BASE}", f"ARG IMAGE_BASE={base}")
        # Only the last stage runs programs from that base image.
        before, _, after = stages.rpartition(_SOURCES_SECRET)
        return before + _APT_SECRET + after
    if not lock.debian_files:
        return stages
    values = {"installers": _INSTALLERS, "folder": _SYSTEM_DOWNLOADS}
    downloads = _LOCKED_DOWNLOADS.format(name="system", **values)
    before = stages.rpartition(_LAST_STAGE_COMMENT)[0].replace("ARG IMAGE_BASE=${BASE}\n", "")
    return before + _LOCKED_SYSTEM.format(downloads=downloads, **values)


def render_apt_downloads(lock: Lock, folder: str) -> str:
    """Return the stage ``download-apt``, which has the packages for ``--apt`` in ``folder``."""
    if lock.debian_files:
        return _LOCKED_DOWNLOADS.format(name="apt", installers=_INSTALLERS, folder=folder)
    return _UNLOCKED_DOWNLOADS.format(
        installers=_INSTALLERS,
        folder=folder,
        secret=_APT_SECRET if lock.base else _SOURCES_SECRET,
        names=" ".join(_check_value(name, APT_PACKAGE) for name in lock.apt_requested),
    )


def describe_apt_layer(lock: Lock) -> str:
    """Return a text that changes whenever the packages for ``--apt`` do, or else nothing."""
    hashes = [package.sha256 for package in lock.debian_files if package.layer == "requested"]
    return " ".join([*lock.apt_requested, *hashes])


def debian_listing_files(lock: Lock) -> dict[str, bytes]:
    """Return the lists that ``download_debs.py`` reads, by their paths in the build context."""
    if not lock.debian_files:
        return {}
    listings = {"layers/system": ""}
    if describe_apt_layer(lock):
        listings["layers/apt"] = ""
    for package in lock.debian_files:
        values = (package.name, package.version, package.sha256, package.archive, package.path)
        line = f"{' '.join(values)} {','.join(package.snapshot_dates)}\n"
        listings[context_folder_of(package)] += line
    return {f"{folder}/debian.txt": text.encode() for folder, text in listings.items()}


def context_folder_of(package: DebianFile) -> str:
    """Return the folder of the build context in which a build looks for a package's file."""
    return "layers/apt" if package.layer == "requested" else "layers/system"


def _check_value(value: str, pattern: str) -> str:
    if not re.match(pattern, value):
        raise ValueError(f"{value!r} cannot go into a Dockerfile")
    return value

"""Build a GPU container image that fits a GPU and driver, and prove it.

    Request + Target -resolve-> Stack -lock-> Lock -render-> Context -build-> Image
    -verify-> Certificate

The names in ``__all__`` are the public API; every submodule is private. They are imported on
first use, so that ``import envbuild`` does nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from envbuild.compatibility.resolver import IncompatibleError, Resolution, resolve
    from envbuild.diagnosis.logs.diagnose_log import Diagnosis, diagnose
    from envbuild.engines.discovery import find_engine
    from envbuild.image.build_image import build
    from envbuild.image.context_folder import write_context
    from envbuild.image.render_context import render
    from envbuild.indexes.settings import Sources
    from envbuild.locking.create_lock import lock
    from envbuild.model.certificate import Certificate, Level
    from envbuild.model.lock import Lock, read_lock
    from envbuild.model.request import Request
    from envbuild.model.stack import Stack
    from envbuild.model.target import Target
    from envbuild.pipeline import make
    from envbuild.util.errors import BadInputError, EnvbuildError, UnavailableError
    from envbuild.util.progress import Progress
    from envbuild.verification.verify_image import verify, verify_local

_HOMES = {
    "model.request": ("Request",),
    "compatibility.resolver": ("IncompatibleError", "Resolution", "resolve"),
    "model.stack": ("Stack",),
    "model.target": ("Target",),
    "diagnosis.logs.diagnose_log": ("Diagnosis", "diagnose"),
    "engines.discovery": ("find_engine",),
    "util.errors": ("BadInputError", "EnvbuildError", "UnavailableError"),
    "image.build_image": ("build",),
    "image.context_folder": ("write_context",),
    "image.render_context": ("render",),
    "locking.create_lock": ("lock",),
    "model.lock": ("Lock", "read_lock"),
    "pipeline": ("make",),
    "util.progress": ("Progress",),
    "indexes.settings": ("Sources",),
    "model.certificate": ("Certificate", "Level"),
    "verification.verify_image": ("verify", "verify_local"),
}

__all__ = [
    "BadInputError",
    "Certificate",
    "Diagnosis",
    "EnvbuildError",
    "IncompatibleError",
    "Level",
    "Lock",
    "Progress",
    "Request",
    "Resolution",
    "Sources",
    "Stack",
    "Target",
    "UnavailableError",
    "build",
    "diagnose",
    "find_engine",
    "lock",
    "make",
    "read_lock",
    "render",
    "resolve",
    "verify",
    "verify_local",
    "write_context",
]


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"envbuild.{module}"), name)
    raise AttributeError(f"module 'envbuild' has no attribute {name!r}")

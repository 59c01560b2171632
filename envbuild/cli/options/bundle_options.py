from typing import Any  # ALIAS

from envbuild.cli.options.sandbox import SandboxOptions
from envbuild.cli.options.sandbox import parse_memory_size as _parse_memory  # ALIAS  # noqa


def grants_of(flags: Any) -> Any:  # ALIAS
    return SandboxOptions(volume=flags["volume"]).parse_permissions(None)

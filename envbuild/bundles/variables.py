"""Choose the environment variables that are stored in a bundle, and parse ``-e`` options."""

import os
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from envbuild.bundles.record import VARIABLE_NAME_PATTERN
from envbuild.matrix.tables import Matrix
from envbuild.util.errors import BadInputError, quoted
from envbuild.util.secret_files import is_secret_name

# These affect any stack. Each framework's own variables are in its file under matrices/.
_COMMON_PATTERNS = (
    *("CUDA_*", "CUDNN_*", "CUBLAS_*", "CUBLASLT_*", "NCCL_*", "NVIDIA_TF32_OVERRIDE", "NPY_*"),
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"),
    *("PYTHONFAULTHANDLER", "PYTHONHASHSEED", "PYTHONOPTIMIZE", "PYTHONWARNINGS"),
)
# These describe one machine or network, or belong to Terraform, which also uses the prefix TF_.
_EXCLUDED_PATTERNS = (
    *("*_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "*_VERSION", "*_IFNAME", "*_HCA", "NCCL_COMM_ID"),
    *("*_HOME", "*_PATH", "*_DIR", "*_ROOT", "*_FILE", "*_URL", "*_ADDR*", "*_HOST*"),
    *("TF_CONFIG", "TF_VAR_*", "TF_CLI_*", "TF_CLOUD_*", "TF_WORKSPACE", "TF_HTTP_*"),
)


def select_stack_variables(environment: Mapping[str, str], matrix: Matrix) -> dict[str, str]:
    """Select the variables to record in a bundle, such as ``CUDA_LAUNCH_BLOCKING``.

    They change how CUDA, Python or a framework behaves. Secrets and machine-specific values, such
    as paths, are left out.
    """
    patterns = list(_COMMON_PATTERNS)
    for framework in matrix.frameworks.values():
        patterns += framework.settings
    selected = {}
    for name, value in sorted(environment.items()):
        if not _matches_any(name, patterns) or _matches_any(name, _EXCLUDED_PATTERNS):
            continue
        if is_secret_name(name) or not re.match(VARIABLE_NAME_PATTERN, name):
            continue
        # An absolute path would not exist in the container.
        if value.isprintable() and not value.startswith("/"):
            selected[name] = value
    return selected


def parse_env_options(options: Sequence[str]) -> dict[str, str]:
    """Parse ``-e`` options as Docker does: ``NAME=value``, or ``NAME`` for its current value."""
    variables = {}
    for option in options:
        name, equals, value = option.partition("=")
        if not re.match(VARIABLE_NAME_PATTERN, name):
            raise BadInputError(f"{quoted(name)} is not a variable's name.", "Write -e NAME=value")
        if not equals and name not in os.environ:
            raise BadInputError(f"{name} is not set here.", f"Write -e {name}=value")
        variables[name] = value if equals else os.environ[name]
    return variables


def _matches_any(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)

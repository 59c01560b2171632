"""The variables that travel with a command: those that steer the stack, and no others."""

import os
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from envbuild.bundles.record import VARIABLE_NAME
from envbuild.bundles.redaction import is_secret_name
from envbuild.matrix.tables import GLOBAL
from envbuild.util.errors import BadInputError, quoted

# Each framework's own are in its matrix file.
_SHARED = (
    *("CUDA_*", "CUDNN_*", "CUBLAS_*", "CUBLASLT_*", "NCCL_*", "NVIDIA_TF32_OVERRIDE", "NPY_*"),
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"),
    *("PYTHONFAULTHANDLER", "PYTHONHASHSEED", "PYTHONOPTIMIZE", "PYTHONWARNINGS"),
)
# These describe one machine or one network, or are Terraform's.
_LOCAL = (
    *("*_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "*_VERSION", "*_IFNAME", "*_HCA", "NCCL_COMM_ID"),
    *("*_HOME", "*_PATH", "*_DIR", "*_ROOT", "*_FILE", "*_URL", "*_ADDR*", "*_HOST*"),
    *("TF_CONFIG", "TF_VAR_*", "TF_CLI_*", "TF_CLOUD_*", "TF_WORKSPACE", "TF_HTTP_*"),
)


def stack_variables(environment: Mapping[str, str]) -> dict[str, str]:
    wanted = [*_SHARED, *(p for f in GLOBAL.frameworks.values() for p in f.settings)]
    return {
        name: value
        for name, value in sorted(environment.items())
        if _matches(name, wanted) and not _matches(name, _LOCAL) and not is_secret_name(name)
        if re.match(VARIABLE_NAME, name) and value.isprintable() and not value.startswith("/")
    }


def parse_env_options(given: Sequence[str]) -> dict[str, str]:
    """As Docker's ``-e``: ``NAME=value``, or a name that stands for its value here."""
    found = {}
    for name, equals, value in (text.partition("=") for text in given):
        if not re.match(VARIABLE_NAME, name):
            raise BadInputError(f"{quoted(name)} is not a variable's name.", "Write -e NAME=value")
        if not equals and name not in os.environ:
            raise BadInputError(f"{name} is not set here.", f"Write -e {name}=value")
        found[name] = value if equals else os.environ[name]
    return found


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


parse_variables = parse_env_options  # ALIAS

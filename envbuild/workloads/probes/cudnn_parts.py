"""Check cuDNN's sub-libraries, or "parts".

From version 8 on, libcudnn is a small library that opens its parts, such as libcudnn_ops.so.9, when
a GPU first needs them. So a framework can import without an error even if a part is missing.
"""

import os
import re

from . import loader

MYPY = False
if MYPY:
    from typing import Any, Dict, List, Optional

_CUDNN_FILE_NAME = re.compile(r"libcudnn(?:-[0-9a-f]{8})?\.so\.(\d+)")
# The parts in NVIDIA's wheels. Only recurrent layers and attention need the "adv" parts.
_PARTS_BY_MAJOR_VERSION = {
    "8": ("ops_infer", "ops_train", "cnn_infer", "cnn_train", "adv_infer", "adv_train"),
    "9": (
        "graph",
        "ops",
        "cnn",
        "heuristic",
        "engines_precompiled",
        "engines_runtime_compiled",
        "adv",
    ),
}


def describe_loaded_cudnn_parts():
    # type: () -> List[Dict[str, Any]]
    """Describe the sub-libraries of every cuDNN that this process has loaded."""
    parts = []
    for path in sorted(loader.list_mapped_files()):
        parts.extend(describe_cudnn_parts(path))
    return parts


def describe_cudnn_parts(library_path):
    # type: (str) -> List[Dict[str, Any]]
    """For each sub-library of this libcudnn, return the file that would load, and any problems.

    Return an empty list if the library is not cuDNN, or is a release with no known sub-libraries.
    """
    match = _CUDNN_FILE_NAME.match(os.path.basename(library_path))
    if not match:
        return []
    major = match.group(1)
    parts = []
    for name in _PARTS_BY_MAJOR_VERSION.get(major, ()):
        soname = "libcudnn_%s.so.%s" % (name, major)
        path = loader.find_library(soname, [library_path])
        expected_path = os.path.join(os.path.dirname(library_path), soname)
        parts.append(
            {
                "soname": soname,
                "path": path,
                "optional": name.startswith("adv"),
                "unmet": loader.trace_load_errors(path) if path else [],
                "stray": _is_from_another_cudnn(path, expected_path),
            }
        )
    return parts


def _is_from_another_cudnn(path, expected_path):
    # type: (Optional[str], str) -> bool
    """Return whether the sub-library at ``path`` belongs to a different installation of cuDNN.

    ``expected_path`` is the file of the same name in the folder of the loaded libcudnn. The two
    files count as different installations if their sizes differ.
    """
    if path is None or not os.path.isfile(expected_path):
        return False
    return os.path.getsize(path) != os.path.getsize(expected_path)

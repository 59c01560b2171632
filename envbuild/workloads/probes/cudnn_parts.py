"""cuDNN from 8 on is a small library that opens its parts by name, when a GPU first needs them."""

import os
import re

from . import loader

MYPY = False
if MYPY:
    from typing import Any, Dict, List, Optional

# As in NVIDIA's wheels. The "adv" parts serve only recurrent layers and attention.
_PARTS = {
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


def survey():
    # type: () -> List[Dict[str, Any]]
    """For each part of a loaded cuDNN, the file that would answer, and what is wrong with it."""
    return [part for path in sorted(loader.mapped()) for part in parts_of(path)]


def parts_of(front):
    # type: (str) -> List[Dict[str, Any]]
    """The same for one library. Any other than cuDNN has no parts."""
    match = re.match(r"libcudnn(?:-[0-9a-f]{8})?\.so\.(\d+)", os.path.basename(front))
    if not match:
        return []
    found = []
    for name in _PARTS.get(match.group(1), ()):
        soname = "libcudnn_%s.so.%s" % (name, match.group(1))
        path = loader.find(soname, [front])
        found.append(
            {
                "soname": soname,
                "path": path,
                "optional": name.startswith("adv"),
                "unmet": loader.complaints(path) if path else [],
                "stray": _is_stray(path, os.path.join(os.path.dirname(front), soname)),
            }
        )
    return found


def _is_stray(path, own):
    # type: (Optional[str], str) -> bool
    """Whether another cuDNN's part would be opened in place of this one's."""
    if path is None or not os.path.isfile(own):
        return False
    return os.path.getsize(path) != os.path.getsize(own)

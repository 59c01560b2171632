"""Separate the output of several cluster nodes, in which each line starts with its node's name.

pdsh and clush print ``node1: ``, ``srun -l`` prints ``0: ``, and ``mpirun --tag-output`` prints
``[1,0]<stdout>:``. The lines of different nodes may be interleaved.
"""

import re

_PREFIXED_LINE = re.compile(
    r"(?:(?P<host>[A-Za-z0-9][\w.@-]{0,252}):(?:[ \t]|$)"
    r"|(?P<rank>\[[0-9]{1,9},[0-9]{1,9}\])<std(?:out|err)>:)(?P<text>.*)"
)
_ABOUT_A_GPU = re.compile(
    r"\b(?:NVIDIA|NVML|Tesla|GeForce|Quadro|TITAN|GRID|[RG]TX|[ABHLT][0-9]{1,3})\b"
)
# The tools themselves start lines with these labels.
_FIELD_NAME = re.compile(r"(?i:name)|GPU[0-9]{0,2}|Device[0-9]{0,2}|NVRM")


def split_by_node(text: str) -> dict[str, str]:
    """Return the text of each node, without its prefixes. Other lines are under the name ``""``.

    Many lines start with a word and a colon, so a prefix counts as a node only if one of its lines
    is about a GPU, and if it has a digit, is repeated, or comes before a CSV row or a UUID.
    """
    lines = text.split("\n")
    matches = [_PREFIXED_LINE.fullmatch(line) for line in lines]
    lines_by_prefix: dict[str, list[str]] = {}
    for match in matches:
        if match:
            lines_by_prefix.setdefault(match["host"] or match["rank"], []).append(match["text"])
    nodes = {prefix: own for prefix, own in lines_by_prefix.items() if _is_node(prefix, own)}

    other_lines = []
    for line, match in zip(lines, matches, strict=True):
        if not match or (match["host"] or match["rank"]) not in nodes:
            other_lines.append(line)
    # A pasted command line names the CSV columns of every node.
    command = [line for line in other_lines if "--query-gpu" in line][:1]
    texts = {node: "\n".join([*command, *own]) for node, own in nodes.items()}
    return {"": "\n".join(other_lines), **texts}


def _is_node(prefix: str, lines: list[str]) -> bool:
    if _FIELD_NAME.fullmatch(prefix) or not any(map(_ABOUT_A_GPU.search, lines)):
        return False
    return bool(len(lines) > 1 or re.search("[0-9]", prefix) or re.search(r",|\(UUID", lines[0]))

"""This machine's GPUs and driver, or those of a pasted description of another."""

from envbuild.host.local import local_machines, local_warning, preferred_machines
from envbuild.host.paste import read_machines
from envbuild.host.selection import Selection
from envbuild.host.smi import query_machines

__all__ = [
    "Selection",
    "local_machines",
    "local_warning",
    "preferred_machines",
    "query_machines",
    "read_machines",
]

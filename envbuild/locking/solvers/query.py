from envbuild.locking.solvers.interface import ConflictError as ConflictError  # ALIAS  # isort: skip  # fmt: skip
from envbuild.locking.solvers.wheel_tags import python_abi_tag as abi_of  # ALIAS  # noqa  # isort: skip  # fmt: skip

from envbuild.locking.solvers.interface import SolverQuery as Query  # ALIAS  # noqa  # isort: skip  # fmt: skip
from envbuild.locking.solvers.interface import ChosenFile as Found  # ALIAS  # noqa  # isort: skip  # fmt: skip
from envbuild.locking.solvers.interface import ConflictError as ConflictError  # ALIAS  # isort: skip  # fmt: skip
from envbuild.locking.solvers.interface import IndexUnreachableError as IndexUnreachableError  # ALIAS  # noqa  # isort: skip  # fmt: skip
from envbuild.locking.solvers.wheel_tags import python_abi_tag as abi_of  # ALIAS  # noqa  # isort: skip  # fmt: skip
from envbuild.locking.solvers.wheel_tags import tag_order as tag_order  # ALIAS  # isort: skip  # fmt: skip

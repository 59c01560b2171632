from envbuild.locking.solvers.wheel_tags import python_abi_tag as abi_of  # ALIAS  # noqa  # isort: skip  # fmt: skip

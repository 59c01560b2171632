from envbuild.locking.solvers.dependency_resolver import DependencyResolver as Solver  # ALIAS  # noqa  # isort: skip  # fmt: skip

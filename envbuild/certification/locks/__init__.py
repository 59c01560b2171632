"""Keep the locks of a build matrix in the repository, so that ``certify`` is repeatable."""

"""One module for each command. A command's docstring is its ``--help``.

Each command imports the rest of envbuild inside its function. That keeps ``--help`` and shell
completion fast, because they never call the function.
"""

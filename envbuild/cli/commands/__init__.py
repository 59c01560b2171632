"""One module for each command. A command's docstring is its ``--help``.

Each command imports what it needs inside its function, so that ``--help`` and shell completion
load none of it.
"""

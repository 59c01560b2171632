"""Options that several commands share, most of them in groups (see :mod:`.groups`).

Even ``--help`` loads these modules, so they import the rest of envbuild only inside functions.
"""

"""Explain what is wrong: with a failed run (``logs``), or with a machine (``doctor``)."""

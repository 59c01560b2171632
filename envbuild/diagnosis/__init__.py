"""Find out why a program failed, from its log (``logs``), or check a machine (``doctor``)."""

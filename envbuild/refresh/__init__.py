"""``envbuild refresh``: deriving compatibility matrix rows from the wheels of new releases."""

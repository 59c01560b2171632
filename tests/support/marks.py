"""Marks for the tests that are too slow for every change. ``.ci/large`` runs them."""

import pytest

large = pytest.mark.large

embedded_is_large = pytest.mark.parametrize(
    "user", ["docker", pytest.param("embedded", marks=large)], indirect=True
)
"""For a test of both engines: CI runs it on Docker, which builds twice as fast."""

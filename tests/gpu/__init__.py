"""The tests that need a real GPU: ``pytest -m gpu``, and the four steps of the offline kit."""

"""Solve dependencies with uv, or with resolvelib for Python 2.7 and for changing a lock."""

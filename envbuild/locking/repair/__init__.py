"""Suggest the smallest change to requirements that cannot be locked."""

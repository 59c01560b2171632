"""The workload module of each framework, named ``NAME_smoke.py``, and their helpers.

docs/development/adding-a-framework.md lists what such a module defines.
"""

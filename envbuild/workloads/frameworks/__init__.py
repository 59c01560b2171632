"""Run the workloads on each framework, with one module named ``NAME_smoke.py`` for each.

The other modules here are their helpers. docs/development/adding-a-framework.md lists what a
``NAME_smoke.py`` must define.
"""

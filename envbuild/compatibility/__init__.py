"""The compatibility rules, and the resolver that uses them to choose a stack.

Start at ``resolver.py``. Nothing here uses the network or runs a program.
"""

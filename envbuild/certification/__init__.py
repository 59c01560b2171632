"""Certify every cell of a project's build matrix, on one machine or on many.

``plan`` expands the project file into cells, ``run`` builds and verifies them, ``fleet`` sends
that work to other machines, and ``reports`` presents the results.
"""

"""Merge the results of ``certify``, and render them as HTML, JUnit XML or Markdown."""

"""Merge results, and write them as HTML, JUnit XML or Markdown."""

"""Print results, progress, and the reasons why a request cannot be built."""

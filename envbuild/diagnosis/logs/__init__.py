"""Find the cause of a failure in its log, and a stack that works."""

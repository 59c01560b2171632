"""Read a failed program's log, find the cause, and suggest a stack that would work."""

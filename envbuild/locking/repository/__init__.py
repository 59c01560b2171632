"""Keep a lock in a repository: make it independent of the machine, and tell if it is up to date."""

"""The dependency solvers: uv, and resolvelib for what uv cannot do."""

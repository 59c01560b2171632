"""Find or install a container engine, and run it. No other package talks to one."""

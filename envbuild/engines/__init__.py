"""Finding, installing and using container engines. No other package talks to an engine."""

"""Search for the stack and the Python on which all of a request's packages can be installed."""

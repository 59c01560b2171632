"""Where packages come from: Python indexes, conda channels, mirrors, credentials and HTTP."""

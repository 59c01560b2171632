"""The command line. It parses options and prints results; the other packages do the work."""

"""One module for each command. It parses options, calls one function, and prints."""

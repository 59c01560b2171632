"""Merge a command's arguments, its ``-r`` files and the project file into one request."""

"""Finds the operators that a backend's source registers, without running or compiling it."""

"""Compiles the runs of statements of a function that cannot be compiled whole."""

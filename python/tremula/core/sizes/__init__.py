"""Sizes that vary: from a program at a few exact sizes to one that serves all up to its bounds."""

"""Captures that differ only in their sizes share programs, which are compiled for bounds."""

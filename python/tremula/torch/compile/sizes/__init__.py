"""Calls whose sizes vary: a few are recorded as samples, and make a family that shares programs."""

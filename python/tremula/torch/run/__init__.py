"""Compiles what was captured, keeps its state, calls it and saves it. It starts at session."""

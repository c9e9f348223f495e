"""`tremula.compile`: records a real call, and lets a program stand for the calls that are like it.

It starts at function. docs/architecture.md tells how the parts fit together.
"""

"""What a call did in Python: its arithmetic on numbers, its changes to objects, and its result."""

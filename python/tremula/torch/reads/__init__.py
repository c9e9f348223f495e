"""What a call read of Python's state, and the guard that tells whether a later call would too."""

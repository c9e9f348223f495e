"""`tremula.export`: a recorded call, as a program that owns its state."""

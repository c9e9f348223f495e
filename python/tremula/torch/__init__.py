"""The PyTorch front end: captures a module as IR, and runs it as a session."""

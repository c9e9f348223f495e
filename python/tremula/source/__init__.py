"""Lets a run of a function's statements be replaced by a call. It knows nothing of PyTorch."""

"""Runs `forward` and its backward pass once, and records them as IR. It starts at micro_batch."""

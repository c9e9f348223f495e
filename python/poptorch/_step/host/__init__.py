"""Python's share of `forward` (counters, draws, what it stores), done for each micro-batch."""

"""Runs programs as StableHLO, through the PJRT client of jaxlib."""

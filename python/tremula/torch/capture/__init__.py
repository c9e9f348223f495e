"""Turns ATen calls on fake tensors into IR. It starts at tracer."""

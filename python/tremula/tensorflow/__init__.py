"""Runs regions of a TensorFlow graph on the engine."""

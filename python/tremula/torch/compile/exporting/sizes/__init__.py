"""Exports whose inputs have axes that vary."""

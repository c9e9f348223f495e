"""Modules that `tremula run` supplies under other names."""

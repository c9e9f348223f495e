"""Automatic sharding, which Tremula lacks."""

from ._absent import refusing

__getattr__ = refusing("autoshard", "Remove the call and select one IPU for each replica.")

"""The profile as a page and as a trace."""

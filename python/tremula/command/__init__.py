"""The `tremula` command, and what it supplies to the scripts that it runs."""

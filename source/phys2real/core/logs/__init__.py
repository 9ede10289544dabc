"""Push logs: writing ours, and reading those of any lab."""

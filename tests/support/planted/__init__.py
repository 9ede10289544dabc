"""Push logs with one known flaw, from Isaac Lab and from the simulated cell."""

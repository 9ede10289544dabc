"""The depth tracker: its accuracy on real frames, and trials in the simulated cell."""

"""The depth tracker: its accuracy on real frames, trials in the simulated cell, and its cost."""

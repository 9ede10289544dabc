"""The depth tracker: on real frames, in the simulated cell, against things that should make it doubt, and its cost."""

"""Reading what `isaaclab train` wrote, without Isaac Lab and without unpickling anything."""

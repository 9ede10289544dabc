"""The learners' settings, in the forms that `isaaclab train` and `play` take."""

"""The agents' configs and algorithms, in the forms that `isaaclab train` and `isaaclab play` take."""

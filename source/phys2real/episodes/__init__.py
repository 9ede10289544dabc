"""What happened in a trial: the `Episode`, push logs, and cutting them into pushes."""

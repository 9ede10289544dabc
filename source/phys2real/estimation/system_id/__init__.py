"""Lining up push logs with the simulator: what differs, and the twin that matches them."""

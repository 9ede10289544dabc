"""A simulated cell that speaks the arm's real protocol, on loopback."""

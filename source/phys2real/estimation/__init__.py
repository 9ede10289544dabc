"""Estimates of the centre of mass, and their fusion."""

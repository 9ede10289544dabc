"""Simulation: the planar kernel, the engines, and the models of the sensors and the servo."""

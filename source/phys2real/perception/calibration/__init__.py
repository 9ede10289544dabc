"""Calibration: where the tracker is in the base frame, where the marker is on the object, and the table's plane."""

"""Seeing the object and the table: cameras, trackers, depth and calibration."""

"""Measuring where the object is: cameras, marker trackers, the depth tracker, and their calibration."""

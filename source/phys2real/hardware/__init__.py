"""The Franka and its cell: model, trackers, safety, calibration and deployment. Nothing here imports torch."""

"""The calibration file, and the extrinsic calibration of marker trackers.

The hand-eye calibration of a depth camera is in `phys2real.perception.depth.hand_eye`.
"""

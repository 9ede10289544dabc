"""Poses, outlines and workspaces in the table's plane, written once for NumPy and torch."""

"""The planar engine: quasi-static pushing in one Warp kernel."""

"""Importing a user's mesh as an object folder.

`pipeline.import_mesh` runs the steps. `formats`, `ply` and `threemf` read the file, `repair` makes one closed solid of
it, and `colliders` decomposes that into convex pieces.
"""

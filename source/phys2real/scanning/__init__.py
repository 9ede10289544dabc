"""Scanning: from a video or photos of an object to an object folder, at true scale.

`reconstruction` runs these stages in order, and `stages` caches each one's result:

1. `frames` selects sharp, well-spread frames.
2. `sfm` finds the cameras by structure from motion. The marker `sheet`, or else a RANSAC plane, gives the `table`.
3. `segmentation` finds the object's mask in every view, with SAM 2.
4. `visual_hull` carves the space that lies inside the masks.
5. `splat` fits 3D Gaussians to the photos, and carves the hull further by TSDF fusion of their depth.

`export` then scales the surface, and writes the object folder with its `report`.

The outline comes from the silhouettes, but hollows and flats only from texture or shading. So a plain flat top comes
out domed, and a hollow in the underside is filled in. A turntable does not work, because the cameras are found from the
whole scene.
"""

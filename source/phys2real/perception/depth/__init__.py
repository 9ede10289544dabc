"""The depth tracker: finding and following an object on a table in depth frames, with or without its mesh.

A frame passes through these modules:

- `plane` finds the table by RANSAC, and `arm` masks out the robot. `view` holds the result.
- `search` finds the object with no initial pose. `registration` refines a pose by ICP, and scores it.
- `tracking` follows the object from frame to frame. `surface` is its model, which `shape_learning` builds if there is
  no mesh.
- `segmentation` and `obstacles` find other things on the table, and the table's edge.

`pipeline` runs these on a live camera that `hand_eye` has calibrated. It does so in its own `process`, which the arm
reaches through `client`. `replay` runs them on `recordings`.

The camera frame is OpenCV's: x to the right, y down and z forward. The table frame has its origin on the table, and z
up. In this package a pose is an array (6,): the object's x, y and yaw in the table frame, and then a small lift, roll
and pitch about the object's middle. Those three absorb the depth's bias, and the rocking of a pushed object.
"""

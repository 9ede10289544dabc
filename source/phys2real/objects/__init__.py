"""The objects that are pushed, and the tool that pushes them.

- `model` describes an object and loads its folder. `folder` and `usd` write one.
- `importing` makes an object from a mesh, `prism` from an outline, and `shapes` at random.
- `outline` and `feet` hold the object's planar geometry and its support.
- `pusher` describes the rod and the Franka Hand, and `fr3` the arm that holds them.
- `cell_usd` writes the arm, its pusher and the table as USD assets for Isaac Lab.
- `stability` checks that a pusher can slide an object, with the mechanics in `leaning` and `resting`.
"""

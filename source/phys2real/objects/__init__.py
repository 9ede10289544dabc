"""The objects that are pushed, and the tool that pushes them.

- `model` describes an object and loads its folder. `folder` and `usd` write one.
- `importing` makes an object from a mesh, `prism` from an outline, and `shapes` at random.
- `outline` and `feet` hold the object's planar geometry and its support.
- `pusher` describes the rod, the foot and the Franka Hand, and `fr3` the arm that holds them.
- `contact_outline` finds the outline that the foot meets, and `printed_foot` is the foot as a part to print.
- `cell_usd` writes the arm, its pusher and the table as USD assets for Isaac Lab.
- `stability` checks that a pusher can slide an object, with the mechanics in `leaning` and `resting`.
- `rocking` limits the speed at which a tall object is pushed.
"""

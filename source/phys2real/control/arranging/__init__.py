"""Taking several objects to their goals, one at a time.

`tabletop` is the geometry of the objects among each other. `search` finds an order of moves. It is helped by `steps`
for one object's way to its goal, `parking` for those in that way, `places` for where a move should end, and `parting`
for objects that touch. `sequencer` hands those moves out as `Move`s, each with a `Controller` and a `landing` for the
pusher, and plans again when one goes wrong. `arranger` carries them out for a caller that only follows targets:
`transit` flies the pusher, and `resting` averages the poses of objects at rest.
"""

"""Taking any method around obstacles, and keeping the object's centre of mass on the table.

`clearance` turns the obstacles and the table's edge into distance fields. `planner` searches them for routes, and
`plan` decides which starts and goals are safe. At each step, `navigator` gives the policy a waypoint as its goal, and
has `guard` check the policy's push before it is made.
"""

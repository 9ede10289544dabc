"""What else the depth camera sees on the table, as obstacles."""

import numpy as np
import shapely

from phys2real.errors import InputError
from phys2real.geometry.poses import length
from phys2real.robot.depth.clusters import clusters
from phys2real.robot.depth.view import Sight
from phys2real.task.obstacles import MAX_OBSTACLES, Layout, Obstacle

SURVEY_MARGIN = 0.1
"""Things count up to this far beyond the region that the object is looked for in, since it may swing out there [m]."""
PADDING = 0.008
"""A thing's outline is grown by this, for the edge that gave no depth and for the camera's error [m]."""
HIDDEN_DEPTH = 0.015
"""It is also drawn out by this away from the camera, which sees its far edge worst [m]."""
_EXPLAINED = 0.015
"""A point that is this near the object, or an obstacle that was given, belongs to it [m]."""
_LEAST_POINTS = 30
_LEAST_SHARE = 0.15
"""A cluster is a thing of its own if so many of its points, and this share of them, belong to nothing else."""


def survey(sight: Sight, region: shapely.Polygon, pushed: shapely.Polygon, given: Layout) -> tuple[Obstacle, ...]:
    """The convex hull and the height of each thing near `region`, but for the `pushed` object and the `given` ones."""
    known = shapely.union_all([pushed, *(shapely.Polygon(each.polygon) for each in given)]).buffer(_EXPLAINED)
    found = []
    for cluster in clusters(sight.whole(), region.buffer(SURVEY_MARGIN)):
        points = cluster.points[~shapely.contains_xy(known, *cluster.points[:, :2].T)]
        if len(points) < max(_LEAST_POINTS, _LEAST_SHARE * len(cluster.points)):
            continue
        away = cluster.centre - sight.table_from_camera[:2, 3]
        behind = points[:, :2] + HIDDEN_DEPTH * away / length(away)
        hull = shapely.multipoints(np.vstack([points[:, :2], behind])).convex_hull.simplify(PADDING / 4)
        outline = hull.buffer(PADDING, join_style="mitre", mitre_limit=1.2).exterior.coords[:-1]
        found.append(Obstacle(polygon=outline, height=float(np.quantile(points[:, 2], 0.99))))
    if len(given) + len(found) > MAX_OBSTACLES:
        raise InputError(f"The camera sees {len(found)} other things on the table. Clear some away.")
    return tuple(found)

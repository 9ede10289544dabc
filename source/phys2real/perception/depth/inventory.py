"""A look at the whole table: which objects are where they were, which have been moved or have gone, and which are new.

An object keeps its name and its frame for as long as the camera can tell which thing it is:

1. An object that is measured within about 2 cm of its last pose, with its last colour, is still there.
2. The others are searched for among the remaining points. An object and a place are matched only if neither has
   another match that is about as good, by shape and by colour. Otherwise the object is ambiguous.
3. An object that has no match is hidden if nothing shows its place to be empty or taken, and otherwise gone.
4. What is left over is new, and its shape is learned.

Two objects of one shape and colour that are put exactly in each other's places cannot be noticed.
"""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import shapely

from phys2real.core.episode import MAX_OBJECTS
from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Array
from phys2real.geometry.outlines import is_inside_convex
from phys2real.geometry.poses import wrap
from phys2real.perception.depth.client import WantedObject
from phys2real.perception.depth.following import FollowedObject, among_others
from phys2real.perception.depth.obstacles import EXPLAINED
from phys2real.perception.depth.registration import (
    LEAST_CONFIDENCE,
    MOST_CONTRADICTED,
    WELL_SEEN,
    PoseEvidence,
    Registration,
    weigh,
)
from phys2real.perception.depth.search import PoseCandidate, search
from phys2real.perception.depth.shape_learning import SeenObject, ShapeLearner, shape_of
from phys2real.perception.depth.surface import PlacedSurface
from phys2real.perception.depth.things import (
    BEHIND_ARM,
    hue_of,
    hues_differ,
    is_behind_arm,
    is_bulky,
    require_in_full_view,
    separate_things,
)
from phys2real.perception.depth.tracking import POINTING_REACH, PoseEstimate, PoseTracker
from phys2real.perception.depth.view import (
    OWN_REACH,
    SHINY_REMEDY,
    SURE_REACH,
    Cluster,
    DepthView,
    Mask,
    PosedFrame,
    has_blind_patch,
    list_places,
)
from phys2real.perception.observations import Presence, Sighting
from phys2real.task.surroundings import Layout

NUDGE = 0.02
"""An object that is found within this distance of its last place has not been exchanged for another [m]."""
CLEARLY_BETTER = 0.08
"""Of two matches, one is clearly better if this much less of the shapes disagrees, as a fraction."""
MOST_UNEXPLAINED = 0.2
"""A learned shape does not match a thing of which more than this fraction lies outside its footprint."""
_HIDDEN = "Too little of it is in view, or something touches it. Move the arm or what stands in front of it aside."
_UNSURE = "The camera cannot tell exactly how the object lies. Turn it a little, and guide the arm aside."


@dataclass(frozen=True)
class _Match:
    """A place where an object may be."""

    name: str
    placed: PlacedSurface
    mismatch: float
    """The fraction of the shapes that disagrees, plus 1 if the colours do."""
    candidate: PoseCandidate | None
    """What the search found, or None if this is the object's last place."""


class Inventory:
    """The objects on the table, by name.

    Args:
        region: The part of the table in which an object's centre must be.
        wanted: The objects that the user has named.
        takes_all: Whether every other thing in the region is an object too, and not an obstacle.
    """

    def __init__(self, region: shapely.Polygon, wanted: Mapping[str, WantedObject], takes_all: bool) -> None:
        self._region = region
        self._wanted = wanted
        self._takes_all = takes_all
        self._objects = {
            name: FollowedObject(PoseTracker(each.surface, region, None, math.inf))
            for name, each in wanted.items()
            if each.surface is not None
        }
        self._hues: dict[str, Array | None] = {}
        self._first_views: dict[str, SeenObject] = {}
        self._new_names = (name for n in itertools.count(1) if (name := f"object-{n}") not in wanted)
        self._retired: dict[str, Sighting] = {}
        """The ambiguous objects whose things have been given new names."""
        self.refusals: list[tuple[Array, str]] = []
        """The centre (2,) of each thing that the last look could not take as an object, with the cause and remedy."""

    @property
    def passed_over(self) -> list[str]:
        """For the operator, a sentence on each of the `refusals`."""
        return [f"The thing at {list_places([centre])} counts as an obstacle. {why}" for centre, why in self.refusals]

    @property
    def found(self) -> dict[str, FollowedObject]:
        """The objects that have a pose, or had one before they went."""
        return {name: each for name, each in self._objects.items() if each.tracker.pose is not None}

    def seen_object(self, name: str) -> SeenObject:
        """All that has been learned of an object that has no mesh."""
        if name not in self._first_views:
            raise InputError(f"The camera has measured no object named {name!r}.")
        first = self._first_views[name]
        return replace(first, surface=self._objects[name].surface) if name in self._objects else first

    def look(self, posed: PosedFrame, obstacles: Layout = ()) -> dict[str, Sighting]:
        """Account for every object in a denoised frame. What lies in the `obstacles` is no object."""
        before = {name: each.placed for name, each in self.found.items() if each.is_on_table}
        estimates = self._in_their_places(posed, before)
        rivals = self._match_the_rest(posed, before, estimates)
        for name, each in self._objects.items():
            each.resume(estimates.get(name, PoseEstimate(None, 0.0, doubt="absent")), posed.frame.time)
        for name in estimates:
            self._measure_again(name, posed)

        view = self._unclaimed(posed, obstacles)
        things = [thing for thing in separate_things(view, self._region) if not self._is_fragment(view, thing)]
        # An object that has never been found is not given up to a new name while it may be one of several things.
        reserved = [match.placed for name in rivals.keys() - self.found.keys() for match in rivals[name]]
        free = [thing for thing in things if all(each.distance(thing.points).mean() > 0 for each in reserved)]
        problems = self._learn(posed, view, free)

        sightings = dict(self._retired)
        for name in [*self._wanted, *self._objects]:
            if name not in sightings:
                sightings[name] = self._sighting(name, posed, view, things, before, rivals.get(name), problems)
        self._forget(sightings)
        return sightings

    def _in_their_places(self, posed: PosedFrame, before: dict[str, PlacedSurface]) -> dict[str, PoseEstimate]:
        """The estimates of the objects that lie about where they did, and of those that are only occluded there."""
        estimates = {}
        present = [self._objects[name] for name in before]
        frames = {name: among_others(posed, self._objects[name], present) for name in before}
        for name, last in before.items():
            tracker = self._objects[name].tracker
            estimate = tracker.follow(frames[name])
            placed = self._objects[name].placed
            if estimate.pose is None:
                evidence, _ = _examine(last, frames[name])
                if evidence.seen < WELL_SEEN and _is_only_occluded(last, evidence, frames[name]):
                    estimates[name] = PoseEstimate(None, estimate.confidence, doubt="hidden")
                continue
            evidence, hue = _examine(placed, frames[name])
            if math.dist(placed.centre, last.centre) > NUDGE or hues_differ(hue, self._hues[name]):
                tracker.move_to(last.pose)
                continue
            estimates[name] = estimate
            # A small part, such as a handle or a knob, may show that the object has been turned where it stands.
            if placed.surface.unseen is None or evidence.contradicted > MOST_CONTRADICTED / 3:
                for candidate in search(placed.surface, frames[name], placed.outline.convex_hull, placed.pose[2]):
                    is_here = math.dist(placed.surface.centre_at(candidate.match.pose), placed.centre) < NUDGE
                    if is_here and candidate.match.confidence >= LEAST_CONFIDENCE:
                        estimates[name] = tracker.adopt(candidate, frames[name])
                        break
        return estimates

    def _match_the_rest(
        self, posed: PosedFrame, before: dict[str, PlacedSurface], estimates: dict[str, PoseEstimate]
    ) -> dict[str, list[_Match]]:
        """Add to `estimates` each other object that has one clear match. Return the matches of the ambiguous ones."""
        while True:
            unclaimed = posed.among([self._objects[name].placed for name in estimates])
            missing = [name for name in self._objects if name not in estimates]
            matches = [match for name in missing for match in self._matches(name, unclaimed, before.get(name))]
            matches = [match for match in matches if not any(_beats(other, match) for other in matches)]
            clear = [match for match in matches if not any(_competes(match, other) for other in matches)]
            for match in clear:
                tracker = self._objects[match.name].tracker
                if match.candidate is None:
                    tracker.move_to(match.placed.pose)
                    estimates[match.name] = PoseEstimate(match.placed.pose, LEAST_CONFIDENCE, "shape")
                elif match.candidate.match.confidence >= LEAST_CONFIDENCE:
                    estimates[match.name] = tracker.adopt(match.candidate, unclaimed)
            # What has been found no longer spoils the fit of an object that touches it.
            if sum(name in estimates for name in missing) in (0, len(missing)):
                names = {match.name for match in matches} - estimates.keys()
                return {name: [match for match in matches if match.name == name] for name in names}

    def _matches(self, name: str, unclaimed: PosedFrame, last: PlacedSurface | None) -> list[_Match]:
        """The places that may hold an object. Its `last` place counts even if something new touches it there."""
        surface = self._objects[name].surface
        pose = self._objects[name].tracker.pose
        places: list[tuple[PlacedSurface, PoseCandidate | None]] = [
            (PlacedSurface(surface, candidate.match.pose), candidate)
            for candidate in search(surface, unclaimed, self._region, None if pose is None else pose[2])
        ]
        if pose is None and (point := self._wanted[name].point) is not None:
            near = [each for each in places if math.dist(each[0].centre, point) < surface.radius + POINTING_REACH]
            places = sorted(near, key=lambda each: math.dist(each[0].centre, point))[:1]
        if last is not None:
            sure = [placed for placed, each in places if each and each.match.confidence >= LEAST_CONFIDENCE]
            if not any(last.overlaps(placed) for placed in sure):
                places = [each for each in places if not last.overlaps(each[0])] + [(last, None)]
        matches = []
        for placed, candidate in places:
            evidence, hue = _examine(placed, unclaimed)
            if candidate is None:
                is_there = evidence.seen >= WELL_SEEN and evidence._replace(fringe=0.0).confidence >= LEAST_CONFIDENCE
                mismatch = evidence.contradicted - CLEARLY_BETTER * is_there  # staying is likelier than moving
            else:
                unexplained = _unexplained_share(placed, unclaimed)
                is_there = unexplained <= MOST_UNEXPLAINED
                mismatch = evidence.contradicted + unexplained
            if is_there:
                matches.append(_Match(name, placed, mismatch + hues_differ(hue, self._hues.get(name)), candidate))
        return matches

    def _measure_again(self, name: str, posed: PosedFrame) -> None:
        """Note the colour of an object that is seen, and refine its shape if it has no mesh."""
        obj = self._objects[name]
        if obj.estimate.pose is None:
            return
        own = among_others(posed, obj, list(self.found.values()))
        _, hue = _examine(obj.placed, own)
        self._hues[name] = self._hues.get(name) if hue is None else hue
        if obj.learner is not None and obj.is_usable:
            obj.learner.refine(own, obj.estimate.pose, obj.estimate.behind_arm)
            obj.take_refined_model()

    def _unclaimed(self, posed: PosedFrame, obstacles: Layout) -> DepthView:
        """The view of the whole frame, in which the objects and the obstacles are marked as other things."""
        claims = [each.placed for each in self.found.values() if each.is_on_table]
        prisms = [(shapely.Polygon(each.polygon).buffer(2 * EXPLAINED), each.top + EXPLAINED) for each in obstacles]

        def is_claimed(points: Array) -> Mask:
            x, y, z = points.T
            masks = [each.distance(points) < SURE_REACH for each in claims]
            masks += [shapely.contains_xy(polygon, x, y) & (z < top) for polygon, top in prisms]
            return np.logical_or.reduce([np.zeros(len(points), bool), *masks])

        return replace(posed, is_other=is_claimed).whole()

    def _is_fragment(self, view: DepthView, thing: Cluster) -> bool:
        """Whether a thing is only a slender part of a known object that its model lacks."""
        present = [each.placed for each in self.found.values() if each.is_on_table]
        is_beside = any(np.median(each.distance(thing.points)) < OWN_REACH for each in present)
        return is_beside and not is_bulky(view, thing)

    def _learn(self, posed: PosedFrame, view: DepthView, things: list[Cluster]) -> dict[str, str]:
        """Make objects of the new things. Return why each wanted object that has no mesh is still not found."""
        problems = {}
        for name, wanted in self._wanted.items():
            if name not in self._objects and name not in self._retired:
                try:
                    thing = _choose(view, self._region, things, wanted)
                    things = [each for each in things if each is not thing]
                    self._add(name, posed, view, thing)
                except InputError as error:
                    problems[name] = str(error)
        self.refusals = []
        for thing in things if self._takes_all else ():
            try:
                if sum(each.is_on_table for each in self._objects.values()) >= MAX_OBJECTS:
                    raise InputError(f"The camera follows at most {MAX_OBJECTS} objects. Clear some away.")
                self._add(None, posed, view, thing)
            except InputError as error:
                self.refusals.append((thing.centre, str(error)))
        return problems

    def _add(self, name: str | None, posed: PosedFrame, view: DepthView, thing: Cluster) -> None:
        require_in_full_view(view, thing)
        learner = ShapeLearner(view, thing)
        name = next(self._new_names) if name is None else name
        tracker = PoseTracker(learner.surface, self._region, None, math.inf)
        tracker.begin(learner.first_pose, posed)
        self._objects[name] = FollowedObject(tracker, learner)
        self._objects[name].resume(PoseEstimate(learner.first_pose, 1.0, "shape"), posed.frame.time)
        self._hues[name] = hue_of(view, thing.mask)
        table_from_object = learner.surface.table_from_object(learner.first_pose)
        camera_from_object = np.linalg.inv(posed.table_from_camera) @ table_from_object
        self._first_views[name] = SeenObject(learner.surface, posed.frame, camera_from_object)

    def _sighting(
        self,
        name: str,
        posed: PosedFrame,
        view: DepthView,
        things: list[Cluster],
        before: dict[str, PlacedSurface],
        matches: list[_Match] | None,
        problems: dict[str, str],
    ) -> Sighting:
        if name in problems:
            return Sighting(name, "gone", None, None, problems[name])
        obj = self._objects[name]
        status: Presence
        if obj.is_usable:
            status, problem = "seen", ""
        elif obj.is_on_table:
            status, problem = "hidden", _HIDDEN if obj.estimate.pose is None else _UNSURE
        elif matches and (len(matches) > 1 or _is_sure(matches[0])):
            status, problem = "ambiguous", self._why_ambiguous(name, matches)
        elif name in before and self._may_be_covered(before[name], posed):
            obj.resume(PoseEstimate(None, 0.0, doubt="hidden"), posed.frame.time)
            status, problem = "hidden", _HIDDEN
        else:
            status, problem = "gone", _UNSURE if matches else self._why_not_found(name, view, things)
        pose = obj.tracker.pose
        shape = None if obj.learner is None else shape_of(obj.surface)
        place = None if pose is None else (float(pose[0]), float(pose[1]), float(wrap(pose[2])))
        return Sighting(name, status, place, shape, problem)

    def _may_be_covered(self, last: PlacedSurface, posed: PosedFrame) -> bool:
        """Whether an object's last place is neither seen to be empty, nor taken by another object."""
        others = [each.placed for each in self.found.values() if each.is_on_table]
        evidence, _ = _examine(last, posed.among(others))
        return evidence.contradicted <= MOST_CONTRADICTED and not any(map(last.overlaps, others))

    def _why_ambiguous(self, name: str, matches: list[_Match]) -> str:
        places = list_places([match.placed.centre for match in matches])
        if name not in self.found:
            if len(matches) == 1:
                return f"The thing at {places} has the shape of two objects. Say where each of them is."
            return (
                f"{len(matches)} things have the object's shape, at {places}. "
                "Take the others away, or name one with --point X Y."
            )
        remedy = "The things there have new names." if self._takes_all else "Put it back, or take the others away."
        return f"It has been moved, and so has something that looks the same. It may be at {places}. {remedy}"

    def _why_not_found(self, name: str, view: DepthView, things: list[Cluster]) -> str:
        if has_blind_patch(view, self._region):
            return f"The object is not found, and something shiny or clear gives almost no depth. {SHINY_REMEDY}"
        if not things:
            is_empty = not any(each.is_on_table for each in self._objects.values())
            cause = "The table is empty." if is_empty else "Only the other objects are seen."
            return f"{cause} Put the object in the workspace, in the camera's view."
        point = None if name in self.found else self._wanted[name].point
        where = "" if point is None else f" near {list_places([np.array(point)])}"
        places = list_places([thing.centre for thing in things])
        cause = f"Nothing{where} has the object's shape. The camera sees things at {places}."
        if self._objects[name].learner is not None:
            return f"{cause} If it was two things that touched, they have come apart. Otherwise, lay it as it lay."
        return f"{cause} Lay it as in its object.png, in full view."

    def _forget(self, sightings: dict[str, Sighting]) -> None:
        """Stop searching for the ambiguous objects whose things have new names, and for the oldest that have gone."""
        gone = [name for name in self.found if sightings[name].status == "gone" and name not in self._wanted]
        renamed = [name for name in self.found if sightings[name].status == "ambiguous" and self._takes_all]
        for name in [*renamed, *gone[:-MAX_OBJECTS]]:
            self._retired[name] = sightings[name]
            del self._objects[name]


def _is_sure(match: _Match) -> bool:
    return match.candidate is None or match.candidate.match.confidence >= LEAST_CONFIDENCE


def _competes(match: _Match, other: _Match) -> bool:
    """Whether two matches cannot both be true."""
    return match is not other and (match.name == other.name or match.placed.overlaps(other.placed))


def _beats(match: _Match, other: _Match) -> bool:
    return match.mismatch + CLEARLY_BETTER < other.mismatch and _competes(match, other)


def _examine(placed: PlacedSurface, posed: PosedFrame) -> tuple[PoseEvidence, Array | None]:
    """How well a frame supports an object at a pose, and the hue (3,) of what is there."""
    view = posed.around(*placed)
    is_inside = view.is_raised.copy()
    is_inside[view.is_raised] = placed.distance(view.raised) < 0
    return weigh(Registration(placed.surface, view, placed.pose), placed.pose), hue_of(view, is_inside)


def _is_only_occluded(placed: PlacedSurface, evidence: PoseEvidence, posed: PosedFrame) -> bool:
    """Whether the camera neither sees through an object, nor sees something higher in its place."""
    view = posed.around(*placed)
    local = placed.surface.unplaced(view.raised, placed.pose)
    is_over = (placed.surface.distance_from_above(local) < 0) & (local[:, 2] > placed.surface.height + view.tolerance)
    return bool(evidence.contradicted <= MOST_CONTRADICTED and is_over.sum() < 50)


def _unexplained_share(placed: PlacedSurface, posed: PosedFrame) -> float:
    """Of the points within a learned shape's envelope, the fraction that is outside its footprint.

    The part of a shape that has been seen fits a larger thing too, whose other points pass for the unseen part.
    """
    surface, pose = placed
    if surface.unseen is None:
        return 0.0
    view = posed.covering(surface.placed(surface.solid.corners, pose))
    points = surface.unplaced(view.raised, pose)[:, :2]
    footprint = shapely.get_coordinates(surface.footprint)[:-1]
    within = points[is_inside_convex(surface.envelope_corners, points)]
    return float(np.mean(~is_inside_convex(footprint, within))) if len(within) else 0.0


def _choose(view: DepthView, region: shapely.Polygon, things: list[Cluster], wanted: WantedObject) -> Cluster:
    """The thing that the user points at, or else the only one. Raises `InputError` if there is no such thing."""
    places = list_places([thing.centre for thing in things])
    if wanted.point is not None and things:
        gaps = [np.linalg.norm(thing.points[:, :2] - wanted.point, axis=1).min() for thing in things]
        if min(gaps) > POINTING_REACH:
            point = list_places([np.array(wanted.point)])
            raise InputError(f"Nothing lies at {point}. The camera sees things at {places}.")
        return things[int(np.argmin(gaps))]
    if len(things) == 1:
        return things[0]
    if any(is_behind_arm(view, thing) for thing in things):
        raise InputError(BEHIND_ARM)
    if has_blind_patch(view, region):
        raise InputError(f"Something on the table gives almost no depth. It may be shiny or clear. {SHINY_REMEDY}")
    if not things:
        raise InputError(
            f"The table is empty, or the object is lower than {2000 * view.floor:.0f} mm. "
            "Put it in the workspace, in the camera's view."
        )
    raise InputError(
        f"There are {len(things)} things on the table, at {places}. Take the others away, or name one with --point X Y."
    )

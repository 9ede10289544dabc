"""The order in which objects are moved, and which are parked on the way.

It is a depth-first search over the objects' poses. An object that has a route to its goal goes there. If none has, the
fewest objects that block one are parked, out of the way of the moves that this makes possible. Several choices of the
object and of its parking place are played out to the end, and the cheapest plan wins. Every step has a route on the
planner's grid, so a plan is known to exist before anything moves.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import shapely

from phys2real.control.arranging import parting, places
from phys2real.control.arranging.parking import ROUTE_GAPS, ParkingSearch, Unblocking
from phys2real.control.arranging.steps import FLIGHT_COST, Plan, StepFinder, poses_after
from phys2real.control.arranging.tabletop import Poses, StuckError, Tabletop, without
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import Pose
from phys2real.task.goals import Goal, Region

_WORTH_A_MOVE = 0.6
"""A delay of more than this is worth avoiding by parking another object [m]."""
_FEW_PARKINGS = 2
_PARKINGS_COMPARED = 3
_ORDERS_COMPARED = 3
_PUSHER_ROOM = 0.04
"""An object that lies this near to another's route may keep the pusher from following it [m]."""


class Effort(NamedTuple):
    """Limits on a search, as numbers of route graphs, so that its result does not depend on the computer's speed."""

    improving: int
    """After this many, the first plan that is found will do."""
    rescuing: int
    """Up to this many, other first steps are still tried if every plan so far has many parkings."""
    most: int
    """After this many, the search gives up."""


class PlanSearch:
    """Finds the steps that take every object to its goal.

    Args:
        table: The objects.
        goals: Their goals. An object that has none may end anywhere.
        is_met: Tells whether a named object meets its goal at a pose.
        slack: The goals' tolerance [m].
        effort: The limits of the search.
    """

    def __init__(
        self,
        table: Tabletop,
        goals: Mapping[str, Goal],
        is_met: Callable[[str, Pose], bool],
        slack: float,
        effort: Effort,
    ) -> None:
        self._table = table
        self._finder = StepFinder(table, goals, is_met, slack)
        self._parking = ParkingSearch(table, self._finder, effort.most)
        self._effort = effort
        self._dead_end: list[str] = []
        """The objects that were left where the search came nearest to a plan."""

    def plan(self, poses: Poses, pusher: Array) -> Plan:
        """Return the steps from these poses, with the pusher at (2,), or raise `StuckError`."""
        has_regions = any(isinstance(goal, Region) for goal in self._finder.goals.values())
        for self._finder.packing in range(len(places.PACKINGS) if has_regions else 1):
            if (found := self._complete(poses, pusher, (), is_root=True)) is not None:
                return found
        name = self._dead_end[0]
        raise StuckError(f"{name} is stuck: {self._explain(name, poses)}", name)

    def plan_after_stall(self, poses: Poses, pusher: Array, name: str, makes_room: bool) -> Plan | None:
        """Return a plan that does not begin by pushing a stalled object the same way again, or None.

        Args:
            poses: Where the objects lie.
            pusher: Where the pusher is (2,).
            name: The stalled object.
            makes_room: Whether to park its nearest neighbour. Otherwise it is first taken into the open itself.
        """
        item = self._table.items[name]
        if makes_room:
            nearest = self._table.near(item.hull(poses[name]), without(poses, [name]), 2 * _PUSHER_ROOM)[:1]
            starts = (
                [each.steps for each in self._parking.parkings(name, nearest, poses, ROUTE_GAPS[:2])] if nearest else []
            )
        else:
            starts = [steps for steps in [self._parking.relocation(name, poses)] if steps]
        for steps in starts:
            if (
                rest := self._complete(poses_after(steps, poses), self._finder.pusher_after(steps), (name,))
            ) is not None:
                return steps + rest
        return None

    def _complete(self, poses: Poses, pusher: Array, served: tuple[str, ...], is_root: bool = False) -> Plan | None:
        """The rest of a plan. `served` lists the objects for which others were parked, so that the search ends."""
        pending = self._finder.pending(poses)
        if not pending:
            return []
        if not self._dead_end or len(pending) < len(self._dead_end):
            self._dead_end = pending
        if self._table.graphs_built > self._effort.most:
            return None

        plans: list[Plan] = []

        def play_out(steps: Plan, served: tuple[str, ...]) -> None:
            if (
                rest := self._complete(poses_after(steps, poses), self._finder.pusher_after(steps), served)
            ) is not None:
                plans.append(self._merged(steps + rest, poses))

        def wants_rescue() -> bool:
            """Most waste comes from a poor first step, such as a parking on the wrong side of another's goal."""
            fewest = min(sum(step.purpose == "park" for step in plan) for plan in plans)
            return is_root and fewest > _FEW_PARKINGS and self._table.graphs_built <= self._effort.rescuing

        has_direct = False
        for steps in self._direct_moves(pending, poses, pusher):
            has_direct = True
            name, known = steps[-1].name, len(plans)
            if self._is_tight(steps) and served.count(name) < 2 and (clearing := self._clearing(name, steps, poses)):
                play_out(clearing, (*served, name))
            if len(plans) == known:
                play_out(steps, served)
            if plans and (self._is_tired or not _moves_a_placed_object(plans[-1])) and not wants_rescue():
                break
        if has_direct:
            return self._cheapest(plans, pusher)

        for name, steps in self._unblockings([name for name in pending if served.count(name) < 2], poses):
            play_out(steps, (*served, name))
            enough = 1 if self._is_tired else _PARKINGS_COMPARED
            if (len(plans) >= enough and not wants_rescue()) or self._table.graphs_built > self._effort.most:
                break
        return self._cheapest(plans, pusher)

    def _direct_moves(self, names: Sequence[str], poses: Poses, pusher: Array) -> Iterator[Plan]:
        """Yield a few ways to take one of the objects straight to its goal. Those by a tight route come last."""
        found = filter(
            None, (self._finder.to_goal(name, poses) for name in self._finder.in_order(names, poses, pusher))
        )
        tight = []
        for steps in itertools.islice(found, _ORDERS_COMPARED):
            if self._is_tight(steps):
                tight.append(steps)
            else:
                yield steps
        yield from sorted(tight, key=self._finder.pushing_cost)

    def _clearing(self, name: str, direct: Plan, poses: Poses) -> Plan | None:
        """Steps that park a neighbour before an object goes to its goal, if that beats the `direct` ones; or None."""
        crossed = self._crossed(name, poses)
        costs = {
            other: self._finder.pushing_cost(self._finder.to_goal(name, without(poses, [other])) or direct)
            for other in crossed
        }
        blocker = min(costs, key=costs.__getitem__, default=None)
        if blocker is None or costs[blocker] > self._finder.pushing_cost(direct) - _WORTH_A_MOVE:
            return None
        for _, _, steps in self._parking.parkings(name, [blocker], poses)[:1]:
            # A neighbour that has yet to move has a way to go in any case, but one that was placed must go back too.
            parkings = 1 if blocker in self._finder.pending(poses) else 2
            if parkings * self._finder.pushing_cost(steps[:-1]) + self._finder.pushing_cost(
                steps[-1:]
            ) < self._finder.pushing_cost(direct):
                return steps
        return None

    def _crossed(self, name: str, poses: Poses) -> list[str]:
        """The movable objects that lie on the route which this one would take to its goal if it were alone."""
        if (alone := self._finder.to_goal(name, {name: poses[name]})) is None:
            return []
        movable = {other: pose for other, pose in without(poses, [name]).items() if self._can_be_moved(other, pose)}
        return self._table.near(self._table.items[name].sweep(alone[-1].route), movable, parting.PARTED)

    def _merged(self, plan: Plan, poses: Poses) -> Plan:
        """The plan from these poses, with one step wherever an object would be put down only to be parked at once."""
        for index, (first, second) in enumerate(itertools.pairwise(plan)):
            if first.name == second.name and first.purpose != "part" and second.purpose == "park":
                reach = self._table.reach(first.name, poses_after(plan[:index], poses))
                if (step := places.step_to_aim(reach, first.name, [second.end])) is not None:
                    return self._merged([*plan[:index], step._replace(purpose="park"), *plan[index + 2 :]], poses)
        return plan

    def _is_tight(self, steps: Plan) -> bool:
        return any(self._table.items[step.name].delay(step) > _WORTH_A_MOVE for step in steps)

    @property
    def _is_tired(self) -> bool:
        return self._table.graphs_built > self._effort.improving

    def _unblockings(self, names: Sequence[str], poses: Poses) -> Iterator[tuple[str, Plan]]:
        """Yield ways to go on when no object can reach its goal, the best first, each with the object that gains."""
        blockers = {name: found for name in names if (found := self._blockers(name, poses))}
        runners_up: list[Unblocking] = []

        def best_of(options: list[Unblocking]) -> list[tuple[str, Plan]]:
            options.sort(key=lambda each: each.cost)
            runners_up.extend(options[2:])
            return [(each.name, each.steps) for each in options[:2]]

        for count in sorted(set(map(len, blockers.values()))):
            options = []
            waiting = [name for name in blockers if len(blockers[name]) == count]
            while waiting:
                name = waiting.pop(0)
                options += self._parking.parkings(name, blockers[name], poses)
                if self._is_tired or not waiting:
                    yield from best_of(options)
                    options = []
        for name in blockers:  # it may be easier to clear the whole way than to squeeze past
            if len(crossed := list(dict.fromkeys(blockers[name] + self._crossed(name, poses)))) > len(blockers[name]):
                yield from best_of(self._parking.parkings(name, crossed, poses))
        yield from ((each.name, each.steps) for each in sorted(runners_up, key=lambda each: each.cost))
        for name in names:
            if parting.touched(self._table, name, poses) and (
                step := self._finder.parting(name, poses, may_carry=True)
            ):
                yield name, [step]

    def _blockers(self, name: str, poses: Poses) -> list[str]:
        """A few objects without which this one could reach its goal. It raises `StuckError` if none would do."""
        table = self._table
        others = without(poses, [name])
        movable = [other for other, pose in others.items() if self._can_be_moved(other, pose)]
        covering = (
            []
            if isinstance(self._finder.goals[name], Region)
            else table.near(self._finder.areas[name], others, parting.TOUCHING)
        )
        covering = [other for other in covering if other in movable]
        unplaced = [
            other
            for other in movable
            if other in covering or other not in self._finder.goals or not self._finder.is_met(other, poses[other])
        ]
        for gone in dict.fromkeys(map(tuple, filter(None, (covering, unplaced, movable)))):
            if (steps := self._finder.to_goal(name, without(poses, gone))) is None:
                continue
            if list(gone) == covering:
                return covering
            way = shapely.union_all([table.items[name].sweep(step.route) for step in steps])
            nearest = table.near(way, {other: poses[other] for other in gone}, math.inf)
            counts = (
                len(table.near(way, {other: poses[other] for other in gone}, gap))
                for gap in (parting.TOUCHING, _PUSHER_ROOM)
            )
            for count in sorted({max(len(covering), 1), *counts} - {0}):
                fewer = list(dict.fromkeys([*covering, *nearest]))[:count]
                if self._finder.to_goal(name, without(poses, fewer)) is not None:
                    return fewer
            return list(gone)
        if self._finder.to_goal(name, without(poses, movable)) is None and len(self._dead_end) == len(
            self._finder.pending(poses)
        ):
            self._dead_end = [name, *(other for other in self._dead_end if other != name)]
        return []

    def _can_be_moved(self, name: str, pose: Pose) -> bool:
        """An object that lies at its goal is not moved if it could not be put back."""
        return (
            name not in self._finder.goals
            or not self._finder.is_met(name, pose)
            or self._table.items[name].accepts(pose)
        )

    def _cheapest(self, plans: Sequence[Plan], pusher: Array) -> Plan | None:
        def cost(plan: Plan) -> float:
            starts = [self._table.items[step.name].centre(step.route[0]) for step in plan]
            ends = [pusher, *(self._finder.pusher_after([step]) for step in plan[:-1])]
            return self._finder.pushing_cost(plan) + FLIGHT_COST * sum(map(math.dist, ends, starts))

        return min(plans, key=cost, default=None)

    def _explain(self, name: str, poses: Poses) -> str:
        """Why an object cannot reach its goal, and the remedy."""
        if self._finder.to_goal(name, {name: poses[name]}) is None:
            if isinstance(self._finder.goals[name], Region):
                return (
                    "it fits nowhere in its region that it can be pushed to. Enlarge the region, or move the region, "
                    "the object or an obstacle."
                )
            return "no route to its goal leaves the pusher room. Move the object, its goal or an obstacle."
        others = without(poses, [name])
        near = self._table.near(
            self._finder.areas[name].union(self._table.items[name].hull(poses[name])), others, _PUSHER_ROOM
        )
        in_way = f"{', '.join(near)} {'is' if len(near) == 1 else 'are'}" if near else "other objects are"
        return (
            f"{in_way} in its way, and no order of moves makes room for it. Leave more room between the goals, or take "
            "an object away."
        )


def _moves_a_placed_object(plan: Plan) -> bool:
    placed = [step.name for step in plan if step.purpose == "goal"]
    return len(set(placed)) < len(placed)

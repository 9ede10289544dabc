"""What the pages' side panels share: text, the legend, and controls that always show the value in use."""

import html
import math
import time
from typing import Any

import viser

from phys2real.core.belief import Belief
from phys2real.core.text import printable
from phys2real.core.top_view import OBJECT_COLOURS
from phys2real.estimation.push_map import COLOURS, MEANINGS
from phys2real.viewer import appearance
from phys2real.viewer.scene import Moment, ObjectState, Scenery, describe_move

_ECHO_SECONDS = 0.3
"""This long after the last entry, the values in use are sent to the tabs once more [s]."""
_TEXT_STYLE = "padding: 0.3em 0.75em; font-size: 0.85em; overflow-wrap: anywhere"
_LEGEND_STYLE = "margin-top: 0.3em; padding: 0.5em 0.75em; border-top: 1px solid #ddd; font-size: 0.8em"
_BANNER_STYLE = (
    "position: fixed; left: 1em; bottom: 1em; z-index: 1000; max-width: min(44em, 55vw); padding: 0.6em 0.9em; "
    "font-size: 0.95em; overflow-wrap: anywhere; color: #222; background: #fff4d6; border: 1px solid #c98a00; "
    "border-radius: 4px"
)


def describe_belief(belief: Belief) -> str:
    """An estimate of the centre of mass, as a line of text."""
    return f"Estimated centre of mass, in the object's frame: {belief}"


def describe_place(state: ObjectState) -> str:
    """Where a single object is, in words."""
    return "" if state.pose is None else "Object at ({:z.3f}, {:z.3f}) m".format(*state.pose)


def describe_objects(scenery: Scenery, moment: Moment) -> list[str]:
    """Lines of text on how far each object is from its goal, and on what is known of its centre of mass."""
    if not scenery.is_arrangement:
        (state,) = moment.objects
        return [scenery.objects[0].error(state), "" if state.belief is None else describe_belief(state.belief)]
    lines = [f"{describe_move(scenery, moment)}." * (moment.pushed is not None)]
    for each, state in zip(scenery.objects, moment.objects, strict=True):
        if state.pose is not None or state.goal is not None:
            doubt = "" if state.belief is None else f", CoM ±{100 * max(state.belief.sigma):.1f} cm"
            lines.append(f"{each.name}: {each.error(state)}{doubt}")
    return lines


def as_html(*lines: str, name: str = "status", style: str = _TEXT_STYLE, is_bold: bool = False) -> str:
    """Plain text as an HTML element, or an empty string if there is no text.

    Args:
        lines: The lines of text, which are escaped. Empty lines are left out.
        name: The element's id.
        style: The element's CSS.
        is_bold: Whether the text is bold.
    """
    text = "<br>".join(html.escape(printable(line)) for line in lines if line)
    style += "; font-weight: 600" * is_bold
    return f'<div id="{name}" style="{style}">{text}</div>' if text else ""


def as_banner(*lines: str) -> str:
    """Lines of plain text over the scene's lower left corner, which stay in sight however the panel is scrolled."""
    return as_html(*lines, name="message", style=_BANNER_STYLE)


def legend(
    has_route: bool = False, has_start: bool = False, has_push_map: bool = True, is_arrangement: bool = False
) -> str:
    """What each mark of a `SceneView` means, as HTML.

    Args:
        has_route: Whether the page draws the planned route.
        has_start: Whether it outlines the object's start.
        has_push_map: Whether it draws the push map.
        is_arrangement: Whether it shows named objects, each with a goal in its own colour.
    """

    def key(symbol: str, colour: appearance.Colour | str, meaning: str) -> str:
        css = colour if isinstance(colour, str) else "rgb({}, {}, {})".format(*colour)
        return f'<span style="display: inline-block; width: 1.3em; color: {css}">{symbol}</span>{meaning}'

    goal = key("■", appearance.GOAL, "the goal") + " &emsp;"
    if is_arrangement:
        goal = key("▣", OBJECT_COLOURS[0], "a goal or a region, in its object's colour") + "<br>"
    lines = [
        goal + key("■", appearance.OBSTACLE, "an obstacle"),
        key("□", appearance.PATH, "where an object is being parked") * is_arrangement,
        key("□", appearance.PATH, "the start, as the task file gives it") * has_start,
        key("━", appearance.ROUTE, "the object's route around obstacles") * has_route,
        key("─", appearance.PATH, "the pusher's path"),
        key("●", appearance.WEIGHT, "the true centre of mass, if it is known"),
        key(
            "◯",
            appearance.BELIEF_ON_COLOURS if is_arrangement else appearance.BELIEF,
            "the estimated centre of mass (90% region)",
        ),
    ]
    if has_push_map:
        lines.append(f"Push map, the band around the {'pushed ' * is_arrangement}object:")
        lines += [key("━", COLOURS[effect], meaning) for effect, meaning in MEANINGS.items()]
    text = "<br>".join(filter(None, lines))
    return f'<div id="legend" style="{_LEGEND_STYLE}">{text}</div>'


def add_slider(
    gui: viser.GuiApi, label: str, low: float, high: float, step: float, decimals: int
) -> viser.GuiSliderHandle[float]:
    """Add a slider with a number box.

    Args:
        gui: The panel to add it to.
        label: Its label.
        low: Its smallest value, at which it starts.
        high: Its largest value.
        step: The step in which it is dragged.
        decimals: The most decimals that its box takes and shows.
    """
    slider = gui.add_slider(label, low, high, step, low)
    slider.precision = decimals
    return slider


class Inputs:
    """Controls that both the user and the page set. The page polls them, so that it is changed from one thread.

    In each frame the page calls `entered`, applies as much of the input as it can, and calls `show` with the values in
    use. So a value that was clamped or refused never stays on a control.
    """

    def __init__(self, *controls: viser.GuiInputHandle[Any]) -> None:
        self._controls = controls
        self._known = self._values()
        self._echo_at = math.inf

    def entered(self) -> list[Any] | None:
        """The value of each control, if the user has changed any since they were last taken or shown."""
        if (values := self._values()) == self._known:
            return None
        self._known = values
        self._echo_at = time.monotonic() + _ECHO_SECONDS
        return values

    def show(self, *values: Any) -> None:
        """Put these values on the controls, unless the user has entered others that have yet to be taken."""
        if self._values() != self._known:
            return
        # A value that was on its way to the tab as the user made an entry has replaced that entry there.
        is_echo_due = time.monotonic() > self._echo_at
        for control, value in zip(self._controls, values, strict=True):
            if is_echo_due and isinstance(value, float):
                control.value = math.nextafter(value, math.inf)  # viser sends only a value that has changed
            control.value = value
        self._known = list(values)
        if is_echo_due:
            self._echo_at = math.inf

    def _values(self) -> list[Any]:
        return [control.value for control in self._controls]

"""A simulated episode as the values of an animated SVG."""

from dataclasses import dataclass

import numpy as np

from phys2real.core.episode import Episode
from phys2real.core.pages import pairs, view_box
from phys2real.evaluation.outcomes import goals_in_force
from phys2real.geometry.poses import to_base_frame
from phys2real.runs.run import Run

PLAYBACK_SPEED = 2
_PAUSE_SECONDS = 2.0
"""The last moment is held for this long, so that the ending can be seen before it starts again."""
_MOST_FRAMES = 300
_BORDER = 0.03


@dataclass(frozen=True)
class Animation:
    """Lists of points and angles, as SVG takes them. Points are in metres, in the robot's base frame."""

    view_box: str
    seconds: float
    workspace: str
    table: str
    obstacles: list[str]
    outline: str
    goal_outlines: list[str]
    com: list[float]
    positions: str
    degrees: str
    beliefs: str | None
    rod: str
    rod_trail: str
    rod_radius: float


def animate(episode: Episode, run: Run, shows_belief: bool) -> Animation:
    assert episode.true_pose is not None and episode.true_com is not None and episode.belief is not None
    period = run.settings.period
    last = len(episode.t) - 1
    stride = 1 + last // _MOST_FRAMES
    pause = round(_PAUSE_SECONDS / period)
    rows = np.arange(0, last + pause + 1, stride).clip(max=last)
    pose = episode.true_pose[rows]
    rod = episode.rod[rows]

    workspace = np.array(run.workspace.outline())
    shown = np.vstack([workspace, *(to_base_frame(run.obj.footprint, each) for each in pose)])
    goals = [goal[-1] for _, goal in goals_in_force(episode, run)]
    return Animation(
        view_box=view_box(shown, _BORDER),
        seconds=round(len(rows) * stride * period / PLAYBACK_SPEED, 2),
        workspace=pairs(workspace),
        table=pairs(run.settings.table) if run.settings.table else "",
        obstacles=list(map(pairs, episode.obstacles)),
        outline=pairs(run.obj.footprint),
        goal_outlines=[pairs(to_base_frame(run.obj.footprint, goal)) for goal in goals],
        com=episode.true_com.round(4).tolist(),
        positions=pairs(pose[:, :2], ";"),
        degrees=";".join(f"{yaw:.1f}" for yaw in np.degrees(np.unwrap(pose[:, 2]))),
        beliefs=pairs(episode.belief[rows, 0], ";") if shows_belief else None,
        rod=pairs(rod, ";"),
        rod_trail=pairs(rod),
        rod_radius=run.settings.pusher.radius,
    )

"""Videos for Isaac Lab's `--video`, at 30 frames a second. Its own recorder takes one frame a control step."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
import torch

from phys2real.core.episode import Episode
from phys2real.objects.shapes import ANY, find_objects
from phys2real.viewer.scene import SceneObject, Scenery
from phys2real.viewer.video import Panel, require_video, write_video


class ClipRecorder:
    """Films the first environment on the schedule of a `VideoRecorderCfg`, from the poses at each physics step."""

    def __init__(self, cfg: Any, env: Any) -> None:
        self.cfg = cfg
        self._env = env
        self._steps = 0
        self._rows: list[np.ndarray] = []
        """For each control step: the object's pose, the pusher, the goal and the CoM at each physics step."""
        self._is_recording = False
        self._has_own_trail = False
        require_video(self._free_path())

    def before_step(self) -> None:
        """Begin a clip if one is due."""
        since_offset = self._steps - self.cfg.step_offset
        interval = self.cfg.video_interval
        self._steps += 1
        env = self._env
        if since_offset == 0 or (since_offset > 0 and interval > 0 and since_offset % interval == 0):
            self.close()
            self._is_recording = True
            self._has_own_trail = env.trail is None
            if self._has_own_trail:
                env.trail = torch.zeros(env.num_envs, env.cfg.decimation, 5, device=env.device)
        if self._is_recording:
            self._conditions = torch.cat([env.state.goal[0], env.state.truth.conditions.com[0]]).cpu()

    def after_step(self) -> None:
        """Store the step's poses, and write the clip if it is complete."""
        if self._is_recording and self._env.trail is not None:
            trail = self._env.trail[0].cpu()
            self._rows.append(torch.cat([trail, self._conditions.expand(len(trail), -1)], dim=1).numpy().astype(float))
            if len(self._rows) >= self.cfg.video_length:
                self.close()

    def close(self) -> None:
        """Write what has been recorded."""
        env = self._env
        steps = self._rows
        self._rows = []
        self._is_recording = False
        if self._has_own_trail:
            env.trail = None
            self._has_own_trail = False
        if not steps:
            return
        rows = np.concatenate(steps)
        goal_ends = np.flatnonzero(np.diff(rows[:, 5:8], axis=0).any(axis=1))
        has_one_com = not np.ptp(rows[:, 8:], axis=0).any()
        episode = Episode(
            t=env.physics_dt * np.arange(len(rows)),
            pose=rows[:, :3],
            rod=rows[:, 3:5],
            goal=tuple(rows[-1, 5:8]),
            earlier_goals=tuple((int(row), tuple(rows[row, 5:8])) for row in goal_ends),
            true_com=rows[0, 8:] if has_one_com else None,
        )
        folders = [] if env.cfg.object == ANY else find_objects(env.cfg.object)
        scenery = Scenery([SceneObject(env.task.obj, folders[0] if folders else None)], env.task.settings.pusher)
        write_video(self._free_path(), [Panel(scenery.obj.name, scenery, episode)], "Simulated in Isaac Lab")

    def _free_path(self) -> Path:
        paths = (
            Path(self.cfg.output_dir, f"{self.cfg.output_filename_prefix}_{index:04d}.mp4")
            for index in itertools.count()
        )
        return next(path for path in paths if not path.exists())

"""The algorithms that `isaaclab train` runs. Their checkpoints also store the curriculum's progress.

Isaac Lab's curricula follow the environment's count of control steps, which starts at zero in each process. Isaac Lab's
commands do not accept a custom runner, so only the algorithm sees both the environment and the checkpoint.
"""

from typing import Any

from rsl_rl.algorithms import PPO
from rsl_rl.env import VecEnv
from tensordict import TensorDict

from phys2real.learning.adaptation import Adaptation
from phys2real.learning.ppo import MuonPPO


class ResumesCurriculum:
    """A mixin for an rsl-rl algorithm. When it resumes from a checkpoint, so does the environment's step count."""

    _env: Any
    _steps_per_iteration: int

    @classmethod
    def construct_algorithm(cls, obs: TensorDict, env: VecEnv, cfg: dict[str, Any], device: str) -> Any:
        """Build the algorithm, and keep a reference to the environment.

        Args:
            obs: An observation, which gives the sizes of the groups.
            env: The wrapped environment.
            cfg: The runner's config.
            device: Where to train.
        """
        algorithm = super().construct_algorithm(obs, env, cfg, device)  # type: ignore[misc]
        algorithm._env = env.unwrapped
        algorithm._steps_per_iteration = cfg["num_steps_per_env"]
        return algorithm

    def save(self) -> dict[str, Any]:
        """The algorithm's checkpoint, with the step count and the curriculum's CoM noise."""
        progress = {"control_steps": self._env.common_step_counter, "com_noise": self._env.task.com_noise}
        return super().save() | progress  # type: ignore[misc]

    def load(self, loaded_dict: dict[str, Any], load_cfg: dict[str, bool] | None, strict: bool) -> bool:
        """Load a checkpoint. If it has no step count, as a run's have none, that is estimated from its iterations.

        Args:
            loaded_dict: The checkpoint.
            load_cfg: What to load, as the algorithm's own `load` takes it.
            strict: Whether the state dicts must match exactly.
        """
        resumes = super().load(loaded_dict, load_cfg, strict)  # type: ignore[misc]
        if resumes:
            estimate = loaded_dict["iter"] * self._steps_per_iteration
            self._env.common_step_counter = loaded_dict.get("control_steps", estimate)
            self._env.curriculum_manager.compute()
        return resumes


class ResumingMuonPPO(ResumesCurriculum, MuonPPO):
    """The algorithm of the teacher and of the baseline."""


class ResumingAdaptation(ResumesCurriculum, Adaptation):
    """The algorithm of the adaptation ensemble."""


class ResumingPPO(ResumesCurriculum, PPO):
    """rsl-rl's own PPO."""

"""The planar task for Gymnasium. Importing this registers it, as `gymnasium.make("phys2real.gym:...")` does."""

import gymnasium

ENV_ID = "Phys2Real/Push-v0"

gymnasium.register(
    ENV_ID,
    entry_point=f"{__name__}.environments:PushEnv",
    vector_entry_point=f"{__name__}.environments:PushVectorEnv",
)

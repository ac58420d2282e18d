"""The Gymnasium ids. Registering them imports neither PyTorch nor any data."""

import gymnasium as gym

STREAM_OF_ID = {
    "shiftbench/GradualCorruption-v0": "gradual",
    "shiftbench/DomainSequence-v0": "domains",
    "shiftbench/ImbalancedEpisodes-v0": "imbalanced",
    "shiftbench/OpenSet-v0": "open-set",
    "shiftbench/PartialSet-v0": "partial",
    "shiftbench/OpenPartialSet-v0": "open-partial",
    "shiftbench/FewShot-v0": "few-shot",
}


def register_environments() -> None:
    for env_id, stream in STREAM_OF_ID.items():
        # The passive checker would warn about the tensors that `device=` asks for.
        gym.register(
            env_id, "shiftbench.envs:StreamEnv", kwargs={"stream": stream}, disable_env_checker=True
        )

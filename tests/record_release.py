"""Records the fixture of a release: interrupted runs and `Agent` states, with the results of uninterrupted ones.

Run the copy of this script in that release's checkout: PYTHONPATH=CHECKOUT python record_release.py ARCHIVE
"""

import shutil
import sys
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

import torchmdp
from torchmdp.builders import random_policies
from torchmdp.environments import RandomLinear
from torchmdp.experiments.config.catalogue import LEARNERS
from torchmdp.experiments.storage.checkpoint_store import CheckpointStore

LINEAR_ENV_TOML = 'env = { name = "linear", horizon = 2, states = 2, actions = 2, dimension = 2 }\n'
EXPERIMENTS = {
    "learners": f"""{LINEAR_ENV_TOML}learner = {list(LEARNERS)}
adversary = {{ name = "attacker", loss_budget = 9, transition_budget = 4 }}
policies = {{ random = 8 }}""",
    "switch": f"""{LINEAR_ENV_TOML}learner = ["geometric-hedge", "uniform"]
adversary = {{ name = "switch", at = 0.7 }}
policies = {{ random = 8 }}""",
    "schedule": """env = { file = "mdp.npz", horizon = 2 }
learner = ["entropy-hedge", "uniform"]
adversary = { name = "schedule", file = "schedule.npz" }
policies = { file = "policies.npz" }""",
    "simulator": """env = { name = "cartpole", horizon = 4, rollouts = 2 }
learner = "entropy-hedge"
adversary = "trap"
policies = { mlp = 4, hidden = 2 }""",
    "encoder": """env = { name = "rich-lock", horizon = 2, observations = 2, dimension = 4 }
learner = "lsvi-ucb"
features = { name = "encoder", dimension = 2, hidden = 2, episodes = 8, steps = 2 }""",
    "sweep": """env = { name = "random", horizon = 2, instances = 2 }
learner = [{ name = "ucbvi", adversary = "none" }, { name = "ftrl-shannon", constants = "paper" }]
adversary = "attacker"
sweep = { "adversary.loss_budget" = [0, 5] }""",
    "gym": """env = { gym = "FrozenLake-v1", horizon = 3, options = { desc = ["SF", "HG"] } }
learner = ["ucbvi", "lsvi-ucb"]
adversary = "phases"
features = "fourier"
""",
}
EPISODE_COUNT = 8


def make_agent(learner_name):
    learner, mdp = LEARNERS[learner_name](), RandomLinear(horizon=2, states=2, actions=2, dimension=2).build()[0]
    policies = random_policies(mdp, 8) if isinstance(learner, torchmdp.PolicySetLearner) else None
    return torchmdp.Agent(learner, mdp, episodes=EPISODE_COUNT, policies=policies)


def run_episodes(agent, episode_count):
    """Return the policy after each of `episode_count` episodes in a deterministic environment."""
    policies = []
    for _ in range(episode_count):
        rewards = np.random.default_rng(agent.episode).uniform(size=(2, 2))
        states = [0, agent.act(0, 0)]
        actions = [states[1], agent.act(1, states[1])]
        options = {"all_rewards": rewards} if agent.learner.full_information else {}
        agent.update([*states, 0], actions, rewards[states, actions], **options)
        policies.append(agent.policy())
    return torch.stack(policies)


def write_input_files(directory):
    """Write the .npz inputs. Only the schedule reaches state 1, so formats 1 and 2 merge the first two policies."""
    transitions, rewards = np.tile([1.0, 0.0], (2, 2, 1)), np.array([[0.5, 0.0], [0.0, 1.0]])
    np.savez(directory / "mdp.npz", transitions=transitions, rewards=rewards)
    np.savez(directory / "policies.npz", policies=[[[0, 0], [0, 0]], [[0, 0], [0, 1]], [[1, 0], [1, 0]]])
    segments = np.stack([transitions, transitions[..., ::-1]])[:, None].repeat(2, 1)
    np.savez(directory / "schedule.npz", rewards=np.tile(rewards, (2, 2, 1, 1)), transitions=segments, starts=[0, 2])


def run_with_unfinished_checkpoint(config_path, output_directory):
    """Run an experiment to the end, but save checkpoints only during the first half of the episodes."""
    save_progress = CheckpointStore.save_progress

    def save_first_half(store, job_index, progress, state):
        if progress.episode <= EPISODE_COUNT // 2:
            save_progress(store, job_index, progress, state)

    options = {"checkpoint_seconds": 1e-9, "engine": "eager", "workers": 1, "progress": False}
    with patch.object(CheckpointStore, "save_progress", save_first_half):
        torchmdp.run(config_path, out=output_directory, **options)


def record_run(config_path):
    output_directory = config_path.with_suffix("")
    run_with_unfinished_checkpoint(config_path, output_directory)
    (output_directory / "regret.csv").rename(config_path.with_suffix(".csv"))
    shutil.rmtree(output_directory / "tensorboard")
    for report_path in output_directory.glob("*.*"):
        report_path.unlink()


def record_agent(learner_name):
    agent = make_agent(learner_name)
    run_episodes(agent, EPISODE_COUNT // 2)
    return {"state": agent.state_dict(), "policies": run_episodes(agent, EPISODE_COUNT // 2)}


def record_release(archive_path):
    with tarfile.open(archive_path, "w:xz") as archive, tempfile.TemporaryDirectory() as directory:
        with chdir(directory):
            write_input_files(Path())
            for name, text in EXPERIMENTS.items():
                Path(f"{name}.toml").write_text(f"episodes = {EPISODE_COUNT}\nseeds = 2\n{text}\n")
                record_run(Path(f"{name}.toml"))
            torch.save({name: record_agent(name) for name in LEARNERS}, "agents.pt")
        archive.add(directory, ".", filter=lambda member: member.replace(uname="", gname="", mtime=0, deep=False))


if __name__ == "__main__":
    record_release(sys.argv[1])

"""The schema of an experiment file. From Python, an object may be passed instead of the table that describes it."""

import tomllib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import field_serializer
from torch import Tensor

from torchmdp import builders
from torchmdp.environments import Environment
from torchmdp.environments.gym import build_gym_mdp, get_environment_name
from torchmdp.errors import InputError, format_unknown_name
from torchmdp.experiments.config.catalogue import EXPERIMENTS
from torchmdp.feedback.model import Delay, LossFeedback
from torchmdp.mdp import MDP, Noise
from torchmdp.mdp.mdp_tensors import MDPTensors
from torchmdp.observation_envs.gym import LiveGymEnvironment
from torchmdp.policy_sets.generation import PolicyGenerator
from torchmdp.policy_sets.policy_set import MergeKey, PolicySet
from torchmdp.regret.metrics import ComparatorTransitions
from torchmdp.settings import Count, Discount, File, NonNegative, Positive, Seed, Settings, convert_to_json
from torchmdp.simulators import PolicyNetworks, Simulator
from torchmdp.utils import memory, validation
from torchmdp.utils.random_stream import RandomStream

_MIN_GAP_OVERSAMPLING = 20


class TopLevel(Settings):
    """The top-level keys. `ComponentFactory` validates the tables."""

    episodes: Count
    planned_episodes: Count | None = None
    seeds: Count = 8
    seed: Seed = 0
    checkpoint_seconds: Positive = 60
    batch: Count | None = None
    comparator: Literal["set", "all"] | None = None
    comparator_transitions: ComparatorTransitions = "actual"
    delay: Delay = 0
    feedback: LossFeedback = "per-step"
    env: Any
    adversary: Any = None
    policies: Any = None
    features: Any = None
    learner: Any
    sweep: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)


class GymEnvironment(Environment):
    gym: Any
    """An environment ID or, from Python, an environment object."""
    horizon: Count | None = None
    discount: Discount = 1.0
    options: dict[str, Any] = {}  # noqa: RUF012

    def build(self) -> list[MDP]:
        return [build_gym_mdp(self.gym, self.horizon, self.discount, self.options)]

    def build_live_environment(self) -> LiveGymEnvironment:
        if self.discount != 1:
            raise InputError(
                f"env.discount is {self.discount}, but the returns of a live environment are not discounted; "
                "set the learner's `discount`"
            )
        return LiveGymEnvironment(self.gym, self.horizon, self.options)

    @field_serializer("gym")
    def _serialise_gym(self, gym: Any) -> str:
        return get_environment_name(gym)

    @field_serializer("options")
    def _serialise_options(self, options: dict[str, Any]) -> Any:
        return convert_to_json(options)


class FileEnvironment(Environment):
    file: File
    horizon: Count | None = None
    noise: Noise = "bernoulli"
    discount: Discount | None = None
    """By default, the file's `discount`, or 1."""
    action_first: bool = False

    def build(self) -> list[MDP]:
        return [MDP.load(self.file, self.horizon, self.noise, discount=self.discount, action_first=self.action_first)]


class PolicySetBuilder(Settings):
    """Set exactly one of file, all, random, greedy, softmax, perturbed and mlp."""

    file: File | None = None
    """An `.npz` file with the array `policies`: actions [N, H, S] or probabilities [N, H, S, A]."""
    all: Literal[True] | None = None
    """Enumerate all deterministic policies."""
    random: Count | None = None
    """Number of deterministic policies with uniformly sampled actions."""
    greedy: Count | None = None
    """Number of greedy policies for random linear parameters."""
    softmax: Count | None = None
    """Number of softmax policies for random linear parameters."""
    perturbed: Count | None = None
    """Number of optimal policies for randomly perturbed rewards."""
    mlp: Count | None = None
    """For a simulator: number of random networks with one hidden layer."""
    temperature: Positive = 0.2
    """For `softmax`: the temperature, applied to scores of variance 1."""
    noise: Positive = 0.3
    """For `perturbed`: the standard deviation, as a fraction of the reward range."""
    hidden: Count = 8
    """For `mlp`: the width of the hidden layer."""
    seed: Seed = 0
    """Random seed of the sampled policies."""
    min_gap: NonNegative = 0
    """Minimum value gap between the best policy and each other policy. Multiplies the sample count by 20."""
    split: bool | None = None
    """Under torchrun, shard the set instead of the seeds. By default, only if it exceeds one rank's memory."""

    def build_policy_set(self, mdp: MDP, merge_key: MergeKey, device: torch.device) -> PolicySet:
        selection_method = self._get_selection_method()
        if selection_method == "mlp":
            raise InputError(
                f"policies.mlp is {self.mlp}, which requires a simulator; on a finite MDP, use `greedy` or `softmax`"
            )
        create_policy_set = partial(
            PolicySet.from_policies,
            mdp,
            min_gap=self.min_gap,
            should_shard=self.split,
            merge_key=merge_key,
            device=device,
        )
        if self.file is not None:
            with validation.open_npz_file(self.file, ["policies"], ["policies"]) as arrays:
                return create_policy_set(arrays["policies"])
        if self.all:
            return create_policy_set(builders.all_policies(_connect_all_states(mdp) if merge_key == "actions" else mdp))
        constructors_by_method: dict[str, Callable[[MDP, int, int], PolicyGenerator]] = {
            "random": PolicyGenerator.from_random,
            "greedy": PolicyGenerator.from_greedy,
            "softmax": partial(PolicyGenerator.from_softmax, temperature=self.temperature),
            "perturbed": partial(PolicyGenerator.from_perturbed, noise=self.noise),
        }
        policy_count = getattr(self, selection_method)
        sample_count = policy_count * (_MIN_GAP_OVERSAMPLING if self.min_gap else 1)
        policy_generator = constructors_by_method[selection_method](mdp, sample_count, self.seed)
        return create_policy_set(policy_generator, max_count=policy_count)

    def build_networks(self, simulator: Simulator) -> PolicyNetworks:
        if (
            self._get_selection_method() != "mlp"
            or self.mlp is None
            or simulator.actions is None
            or self.min_gap
            or self.split
        ):
            raise InputError(
                "a simulator requires discrete actions and `policies.mlp`, without `min_gap` or `split`; got "
                f"actions={simulator.actions}, mlp={self.mlp}, min_gap={self.min_gap} and split={self.split}"
            )
        input_size = sample_initial_observation(simulator).shape[1]
        parameter_count = self.mlp * self.hidden * (input_size + simulator.actions)
        memory.check_memory_limit(parameter_count, "the policy set", "`mlp` or `hidden`")
        return PolicyNetworks.sample_mlps(self.mlp, input_size, simulator.actions, self.hidden, self.seed)

    def _get_selection_method(self) -> str:
        """Return the name of the one setting that selects the policies, or raise InputError."""
        values_by_method = {
            "policies.file": self.file,
            "policies.all": self.all,
            "policies.random": self.random,
            "policies.greedy": self.greedy,
            "policies.softmax": self.softmax,
            "policies.perturbed": self.perturbed,
            "policies.mlp": self.mlp,
        }
        return validation.get_single_key(values_by_method).removeprefix("policies.")


def sample_initial_observation(simulator: Simulator) -> Tensor:
    """Return one observation [1, ...], which determines the input size of networks."""
    return simulator.observe(simulator.reset(RandomStream.from_seed_tuples([(0,)])))


def _connect_all_states(mdp: MDP) -> MDP:
    """Return `mdp` with uniform transitions, because corrupted transitions can reach any state."""
    mdp_tensors = mdp.tensors
    transitions = mdp_tensors.initial.new_full((1, mdp.states, mdp.actions, mdp.states, 1), 1 / mdp.states)
    return mdp.replace(
        tensors=MDPTensors.from_dense(transitions, mdp_tensors.mean_loss, mdp_tensors.initial, mdp_tensors.allowed)
    )


def find_experiment_file(experiment: str | Path) -> Path:
    """Return the TOML file of `experiment`, which is a path or the name of a built-in experiment."""
    path = Path(experiment)
    if path.is_file():
        return path
    if str(experiment).lower() in EXPERIMENTS:
        return EXPERIMENTS[str(experiment).lower()]
    if path.suffix or len(path.parts) > 1:
        raise InputError(f"experiment is {str(path)!r}: no such file")
    raise InputError(format_unknown_name("experiment", str(experiment), EXPERIMENTS))


def read_experiment_file(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeError as error:
        raise InputError(f"the experiment file is not in UTF-8; save it with that encoding ({error})") from error
    except (OSError, tomllib.TOMLDecodeError) as error:
        raise InputError(f"the experiment file cannot be read as TOML: {error}") from error

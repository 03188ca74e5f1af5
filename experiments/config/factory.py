"""Builds the objects that an experiment's tables describe. Sweep points with equal tables share the objects."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchmdp.adversaries import Adversary, Attacker, Schedule
from torchmdp.adversaries.oblivious import Oblivious
from torchmdp.checkpoint.migrations import apply_implied_settings
from torchmdp.environments import Environment
from torchmdp.errors import InputError
from torchmdp.experiments.config import catalogue
from torchmdp.experiments.config.environment_parser import (
    ParsedEnvironment,
    has_finite_states,
    is_nonempty_sequence_of,
    parse_environment,
)
from torchmdp.experiments.config.features import FeatureFactory, ImportedFeatures
from torchmdp.experiments.config.schema import (
    FileEnvironment,
    GymEnvironment,
    PolicySetBuilder,
    sample_initial_observation,
)
from torchmdp.experiments.config.series import LEARNER_CLASSES, AnyLearner
from torchmdp.experiments.config.sweep import Table, get_explicit_settings, is_disabled
from torchmdp.experiments.config.user_inputs import (
    attach_whole_table,
    get_environment_inputs,
    get_feature_inputs,
    get_policy_inputs,
)
from torchmdp.linear import LSVIUCB
from torchmdp.mdp import MDP
from torchmdp.neural import ReplayLSVIUCB
from torchmdp.observation_envs.base import ObservationEnvironment
from torchmdp.observation_envs.dataset import Dataset
from torchmdp.observation_envs.simulator import SimulatorEnvironment
from torchmdp.policy_sets.policy_set import MergeKey, PolicySet
from torchmdp.settings import Settings, convert_to_json
from torchmdp.simulators import PolicyNetworks, Simulation, Simulator
from torchmdp.utils import registry
from torchmdp.utils.pytrees import (
    map_leaves,
)
from torchmdp.utils.user_modules import ModuleImporter

ROLLOUT_SEED = 0
"""The seed of the rollouts from which a simulator's policy set is estimated."""


@dataclass(frozen=True)
class ProblemSetup:
    """The objects that the `env`, `policies` and `features` tables describe."""

    mdps: list[MDP]
    policy_sets: list[PolicySet]
    feature_factory: FeatureFactory | None
    policy_builder: PolicySetBuilder | None
    settings: dict[str, Any]
    """The resolved `env`, `policies` and `features` tables, as JSON data."""
    user_inputs: dict[str, Any]

    @property
    def trainable_features(self) -> FeatureFactory | None:
        return self.feature_factory if self.feature_factory and self.feature_factory.is_trainable else None


@dataclass(frozen=True)
class ObservationProblem:
    """The counterpart of `ProblemSetup` for a learner that acts on observations."""

    environment: ObservationEnvironment
    features: nn.Module | None
    feature_factory: FeatureFactory | None
    settings: dict[str, Any]


def compute_cache_key(tables: Any) -> str:
    """Return a key that is equal for equal `tables`. Arrays, modules, classes and user objects compare by identity."""

    def get_leaf_key(leaf: Any) -> Any:
        is_scalar = isinstance(leaf, str | int | float | Path | None)
        has_complete_repr = is_scalar or (
            isinstance(leaf, Settings) and leaf.is_built_in and not isinstance(leaf, Dataset)
        )
        return leaf if has_complete_repr else f"object {id(leaf)}"

    return repr(map_leaves(get_leaf_key, tables))


class ComponentFactory:
    """Builds components with the defaults of format `origin_version`. File paths are relative to `base_directory`.

    A `config` argument is a name, a dict or an object. `key_path` is its key in the experiment file, for messages.
    """

    def __init__(self, base_directory: Path, device: torch.device, origin_version: int) -> None:
        self._validation_context = {"base_directory": base_directory, "importer": ModuleImporter(base_directory)}
        self._device = device
        self._origin_version = origin_version
        self._cache: dict[str, Any] = {}

    def build_learner(self, config: Mapping[str, Any], key_path: str, env: Any) -> AnyLearner:
        """Return the learner for the `env` table, which selects between the two forms of lsvi-ucb."""
        if _is_lsvi_reference(config) and not self.has_finite_states(env):
            reference = config["name"]
            settings = get_explicit_settings(reference) if isinstance(reference, Settings) else config
            config = {**settings, "name": ReplayLSVIUCB}
        learner = config.get("name")
        if not isinstance(learner, LEARNER_CLASSES):
            classes_by_name: dict[str, Any] = catalogue.OBSERVATION_LEARNERS | catalogue.LEARNERS
            learner = registry.build_named_settings(
                LEARNER_CLASSES, classes_by_name, config, key_path, self._validation_context
            )
        elif len(config) > 1:
            raise InputError(
                f"{key_path} is a learner object, so it accepts only `label`, `adversary` and `features`; "
                f"it has the keys {sorted(config.keys() - {'name'})}"
            )
        return self._apply_defaults(learner)

    def build_adversary(self, config: Any, key_path: str) -> Adversary[Any] | None:
        if is_disabled(config):
            return None
        if not isinstance(config, Adversary):
            config = registry.build_named_settings(
                Adversary, catalogue.ADVERSARIES, config, key_path, self._validation_context
            )
        return self._apply_defaults(config)

    def select_merge_key(self, adversary: Adversary[Any] | None) -> MergeKey:
        """Return the key for deduplicating policies. Policies with equal keys have equal losses under `adversary`."""
        if adversary is None or self._origin_version <= 2:
            return "features"
        if type(adversary) is Attacker:
            changes_transitions = adversary.transition_budget > 0
        elif type(adversary) is Schedule:
            changes_transitions = adversary.has_transitions()
        else:
            is_built_in_oblivious = adversary.is_built_in and isinstance(adversary, Oblivious)
            changes_transitions = not is_built_in_oblivious and type(adversary).world is not Adversary.world
        return "actions" if changes_transitions else "occupancy"

    def build_problem(self, env: Table, policies: Table, features: Table, merge_key: MergeKey) -> ProblemSetup:
        """Return the `ProblemSetup` of the tables. Policy sets of finite MDPs do not depend on `features`."""
        problem_setup = self._get_base_problem(env.value, policies.value, features.value, features.path)
        policy_builder = problem_setup.policy_builder
        policy_sets = problem_setup.policy_sets or self._get_or_build(
            ("policies", env.value, policies.value, merge_key),
            lambda: self._build_policy_sets(policy_builder or policies.value, env.value, merge_key),
        )
        builder_settings = _serialise_table(policy_builder) if policy_builder else {}
        policy_settings = {"size": policy_sets[0].policy_count} | builder_settings if policy_sets else None
        return replace(
            problem_setup,
            policy_sets=policy_sets,
            settings=problem_setup.settings | {"policies": policy_settings},
            user_inputs=problem_setup.user_inputs | get_policy_inputs(policy_builder, policy_sets),
        )

    def has_finite_states(self, env: Any) -> bool:
        """Return whether the `env` table describes MDPs with a transition table."""
        return self._get_or_build(("has finite states", env), lambda: has_finite_states(self.parse_environment(env)))

    def parse_environment(self, env: Any) -> ParsedEnvironment:
        return self._apply_defaults(parse_environment(env, self._validation_context))

    def build_observation_problem(self, env: Table, features: Table, learner_label: str) -> ObservationProblem:
        """Return the environment and the features for a learner that acts on observations."""
        environment, env_settings = self._get_or_build(
            ("observation env", env.value), lambda: self._build_observation_environment(env.value, learner_label)
        )
        feature_factory = self._parse_feature_factory(features.value, features.path)
        if feature_factory is not None and feature_factory.is_trainable:
            raise InputError(
                f"{features.path} is {registry.get_name(feature_factory)!r}, which is trained in advance, but "
                f"{learner_label} acts on observations; neural-linear trains its features online"
            )
        example_observations = environment.example_observation[None]
        module = self._build_feature_module(feature_factory or features.value, example_observations)
        settings = {
            "env": env_settings,
            "policies": None,
            "features": _serialise_features(features.value, feature_factory),
        }
        return ObservationProblem(environment, module, feature_factory, settings)

    def _build_observation_environment(
        self, env: Any, learner_label: str
    ) -> tuple[ObservationEnvironment, dict[str, Any]]:
        """Return the environment, and its resolved table as JSON data."""
        match env_settings := self.parse_environment(env):
            case Dataset():
                return env_settings.build_bandit(), _serialise_table(env_settings)
            case Simulator():
                return SimulatorEnvironment(env_settings), _serialise_table(env_settings)
            case GymEnvironment():
                return env_settings.build_live_environment(), _serialise_table(env_settings)
        raise InputError(
            f"env is a finite MDP, but {learner_label} acts on observations, so it requires a data set, a simulator or "
            "a gymnasium environment"
        )

    def _build_policy_sets(self, policies: Any, env: Any, merge_key: MergeKey) -> list[PolicySet]:
        """Return the policy set of each instance of `env`, or an empty list if `policies` is None."""
        policy_sets = [
            policies.build_policy_set(mdp, merge_key, self._device)
            if isinstance(policies, PolicySetBuilder)
            else PolicySet.from_policies(mdp, policies, merge_key=merge_key, device=self._device)
            for mdp in self._get_environment(env)[1]
            if policies is not None
        ]
        return list(map(attach_whole_table, policy_sets)) if self._origin_version <= 2 else policy_sets

    def _apply_defaults[Component](self, component: Component) -> Component:
        return apply_implied_settings(component, self._origin_version)

    def _get_or_build[Result](self, key_values: tuple[Any, ...], build_result: Callable[[], Result]) -> Result:
        if (cache_key := compute_cache_key(key_values)) not in self._cache:
            self._cache[cache_key] = build_result()
        return self._cache[cache_key]

    def _get_base_problem(self, env: Any, policies: Any, features: Any, features_path: str) -> ProblemSetup:
        return self._get_or_build(
            ("problem", env, policies, features),
            lambda: self._build_base_problem(env, policies, features, features_path),
        )

    def _build_base_problem(self, env: Any, policies: Any, features: Any, features_path: str) -> ProblemSetup:
        """Return the `ProblemSetup` without the policy sets of finite MDPs, which depend on the adversary."""
        environment, base_mdps = self._get_environment(env)
        policy_builder = self._parse_policy_builder(policies)
        feature_factory = self._apply_defaults(self._parse_feature_factory(features, features_path))
        is_trainable = feature_factory is not None and feature_factory.is_trainable
        features_or_factory = feature_factory or features
        policy_sets: list[PolicySet] = []
        if isinstance(environment, Simulator):
            module = self._build_feature_module(features_or_factory, sample_initial_observation(environment))
            if is_trainable:  # `train_features` estimates the moments of the trained features
                base_problem = self._get_base_problem(env, policies, None, "")
                simulation = replace(base_problem.mdps[0].simulation, features=module)
                mdp, policy_set = simulation.build_untrained_surrogate(base_problem.policy_sets[0], self._device)
            else:
                networks = _build_networks(environment, policy_builder or policies)
                simulation = Simulation(environment, networks.module, module)
                mdp, policy_set = simulation.build_surrogate(networks, ROLLOUT_SEED, self._device)
            mdps, policy_sets = [mdp], [policy_set]
        else:
            mdps = [_replace_features(mdp, features_or_factory) for mdp in base_mdps]
        if not is_trainable:
            mdps = self._freeze_features(mdps)
        settings = {
            "env": _serialise_table(environment) if environment else _serialise_mdp_sizes(mdps),
            "policies": None,
            "features": _serialise_features(features, feature_factory),
        }
        uses_observations = isinstance(features_or_factory, FeatureFactory | nn.Module)
        user_inputs = get_environment_inputs(environment, base_mdps, uses_observations)
        user_inputs |= get_feature_inputs(features_or_factory, mdps)
        return ProblemSetup(mdps, policy_sets, feature_factory, policy_builder, settings, user_inputs)

    def _freeze_features(self, mdps: list[MDP]) -> list[MDP]:
        return [mdp.freeze_features(self._device) for mdp in mdps]

    def _get_environment(self, config: Any) -> tuple[Environment | Simulator | None, list[MDP]]:
        return self._get_or_build(("env", config), lambda: self._build_environment(config))

    def _build_environment(self, config: Any) -> tuple[Environment | Simulator | None, list[MDP]]:
        """Return the environment (None if `config` contains MDP objects) and its instances (none for a simulator)."""
        environment = self.parse_environment(config)
        if isinstance(environment, list):
            return None, self._freeze_features(environment)
        if isinstance(environment, Dataset):
            raise InputError(
                "env is a data set, so it supports only learners that act on observations, such as lsvi-ucb, "
                "neural-linear and uniform"
            )
        return environment, [] if isinstance(environment, Simulator) else self._freeze_features(environment.build())

    def _parse_policy_builder(self, config: Any) -> PolicySetBuilder | None:
        """Return the builder that `config` describes, or None if `config` is not a table."""
        if not isinstance(config, Mapping | str):
            return None
        return self._apply_defaults(
            registry.validate_settings(PolicySetBuilder, config, "policies", self._validation_context)
        )

    def _parse_feature_factory(self, config: Any, key_path: str) -> FeatureFactory | None:
        """Return the factory that `config` describes, or None if `config` is an array, a module or None."""
        if isinstance(config, FeatureFactory):
            return config
        if not isinstance(config, Mapping | str):
            return None
        factory_arguments = {"name": config} if isinstance(config, str) else dict(config)
        factory_name = factory_arguments.pop("name", None)
        if ":" not in str(factory_name):
            return registry.build_named_settings(
                FeatureFactory, catalogue.FEATURES, config, key_path, self._validation_context
            )
        factory = ImportedFeatures(
            factory=registry.import_object(factory_name, key_path, self._validation_context),
            arguments=factory_arguments,
        )
        try:
            module = factory.build_seeded_module(torch.empty(0))
        except TypeError as error:
            raise InputError(f"{key_path}: {error}") from error
        if not isinstance(module, nn.Module):
            raise InputError(f"{key_path}: {factory_name} returned {type(module).__name__}; expected a torch.nn.Module")
        return factory

    def _build_feature_module(self, features: Any, example_observations: Tensor) -> nn.Module | None:
        """Return a copy of the module that `features` describes, in evaluation mode, or None if there is none."""
        if isinstance(features, FeatureFactory):
            features = features.build_seeded_module(example_observations)
            if features is None:
                raise InputError("features is 'one-hot', but env has no finite state space and no one-hot features")
        if not isinstance(features, nn.Module | None):
            raise InputError(
                f"features has type {type(features).__name__}; without finite states, expected a torch.nn.Module"
            )
        return None if features is None else deepcopy(features).to(self._device).eval()


def _is_lsvi_reference(config: Mapping[str, Any]) -> bool:
    """Return whether the `name` of a learner's table is the name, the class or an instance of `LSVIUCB`."""
    reference = config.get("name")
    if isinstance(reference, str):
        return registry.normalise_name(reference) == LSVIUCB.name
    return reference is LSVIUCB or (type(reference) is LSVIUCB and len(config) == 1)


def _replace_features(mdp: MDP, features: Any) -> MDP:
    """Return `mdp` with `features`, which is a factory, a module or an array; or `mdp` itself for None."""
    if isinstance(features, FeatureFactory):
        return mdp.with_features(features.build_seeded_module(mdp.observations))
    return mdp if features is None else mdp.with_features(features)


def _build_networks(simulator: Simulator, policies: Any) -> PolicyNetworks:
    if isinstance(policies, PolicyNetworks):
        return policies
    if isinstance(policies, PolicySetBuilder):
        return policies.build_networks(simulator)
    if is_nonempty_sequence_of(policies, nn.Module):
        return PolicyNetworks.of(policies)
    raise InputError(
        f"policies has type {type(policies).__name__}, but a simulator requires neural policies: `policies.mlp`, or "
        "from Python a list of modules"
    )


def _serialise_table(table: Settings) -> dict[str, Any]:
    if isinstance(
        table, GymEnvironment | FileEnvironment | Dataset | PolicySetBuilder
    ):  # these tables have no `name` key
        return table.model_dump(mode="json", fallback=registry.format_object)
    return registry.serialise_settings(table)


def _serialise_features(config: Any, factory: FeatureFactory | None) -> Any:
    if isinstance(factory, ImportedFeatures):
        return convert_to_json(config)
    if factory is not None:
        return _serialise_table(factory)
    return None if config is None else {"name": type(config).__name__}


def _serialise_mdp_sizes(mdps: list[MDP]) -> dict[str, Any]:
    mdp = mdps[0]
    return {"arrays": f"MDP(horizon={mdp.horizon}, states={mdp.states}, actions={mdp.actions})", "instances": len(mdps)}

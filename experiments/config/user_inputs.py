"""Selects the files and arrays that the user supplies, as opposed to those that built-in code generates from settings.

The `get_*_inputs` functions return a pytree of paths, tensors and scalars by table name. It is empty if the table's
arrays are generated. Stored digests depend on the keys and on the order of the leaves.
"""

from typing import Any

from torch import Tensor

from torchmdp.environments import Environment
from torchmdp.experiments.config.features import FeatureFactory, ImportedFeatures
from torchmdp.experiments.config.schema import FileEnvironment, GymEnvironment, PolicySetBuilder
from torchmdp.mdp import MDP
from torchmdp.mdp.features import FeatureTable
from torchmdp.policy_sets.policy_set import PolicySet
from torchmdp.simulators import Simulator

GYM_ID_KEY = "gym_id"
"""Replaces the key "env" if the settings specify a registered Gymnasium environment."""


def list_mdp_tensors(mdp: MDP) -> list[Tensor]:
    mdp_tensors = mdp.tensors
    return [
        mdp_tensors.successor,
        mdp_tensors.probability,
        mdp_tensors.loss,
        mdp_tensors.initial,
        mdp_tensors.allowed,
        mdp_tensors.noisy,
    ]


def list_mdp_arrays(mdp: MDP) -> list[Any]:
    """Return the data that defines `mdp`, except its features and observations."""
    return [list_mdp_tensors(mdp), (mdp.units.low, mdp.units.high, mdp.units.is_reward), mdp.stationary]


def get_feature_table(mdp: MDP) -> Tensor | None:
    """Return the features [S, A, d], or None if they are one-hot or not yet frozen."""
    return mdp.features.table if isinstance(mdp.features, FeatureTable) else None


def list_policy_arrays(policy_sets: list[PolicySet]) -> list[tuple[Any, Any]]:
    """Return each set's network parameters or policy table, and its policy indices; or their digests, if sharded."""
    return [
        policy_set.whole_set_summary.digest_inputs
        if policy_set.whole_set_summary
        else (
            policy_set.samples.parameters if policy_set.samples else policy_set.policy_table,
            policy_set.policy_indices,
        )
        for policy_set in policy_sets
    ]


def attach_whole_table(policy_set: PolicySet) -> PolicySet:
    """Return `policy_set` with the table of all ranks as a digest input, which runs of formats 1 and 2 require."""
    if (summary := policy_set.whole_set_summary) is None:
        return policy_set
    digest_inputs = policy_set.shard.gather_rows(policy_set.policy_table), summary.digest_inputs[1]
    return policy_set._replace(whole_set_summary=summary._replace(digest_inputs=digest_inputs))


def get_environment_inputs(
    environment: Environment | Simulator | None, mdps: list[MDP], uses_observations: bool
) -> dict[str, Any]:
    """Return the user's inputs to `mdps`. `environment` is None if the user supplied the MDP objects."""
    if isinstance(environment, FileEnvironment):
        return {"env": environment.file}
    is_gym = isinstance(environment, GymEnvironment)
    if isinstance(environment, Simulator) or (environment is not None and environment.is_built_in and not is_gym):
        return {}
    has_gym_id = isinstance(environment, GymEnvironment) and isinstance(environment.gym, str)
    mdp_arrays = [
        [*list_mdp_arrays(mdp), get_feature_table(mdp), mdp.observations if uses_observations else None] for mdp in mdps
    ]
    return {GYM_ID_KEY if has_gym_id else "env": mdp_arrays}


def get_feature_inputs(features: Any, mdps: list[MDP]) -> dict[str, Any]:
    """Return the user's inputs to the features of `mdps`. `features` is a factory, a module, an array or None."""
    is_built_in = isinstance(features, FeatureFactory) and features.is_built_in
    if features is None or (is_built_in and not isinstance(features, ImportedFeatures)):
        return {}
    return {"features": [get_feature_table(mdp) for mdp in mdps]}


def get_policy_inputs(policy_builder: PolicySetBuilder | None, policy_sets: list[PolicySet]) -> dict[str, Any]:
    """Return the user's inputs to `policy_sets`. `policy_builder` is None if the user supplied arrays or modules."""
    if policy_builder is not None:
        return {} if policy_builder.file is None else {"policies": policy_builder.file}
    return {"policies": list_policy_arrays(policy_sets)} if policy_sets else {}

"""A set of neural policies: one architecture, and stacked parameters."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from torchmdp.errors import InputError
from torchmdp.settings import Count, GeneratorSeed, validate_arguments, validate_value
from torchmdp.utils import memory

Parameters = dict[str, Tensor]


@dataclass(frozen=True)
class PolicyNetworks:
    """N neural policies with the same architecture, which are evaluated in parallel."""

    module: nn.Module
    """The architecture, which maps observations [n, ...] to outputs [n, A]. Its parameter values are not used."""
    parameters: Parameters
    """The parameters and buffers of all policies by name, each with a first axis of length N."""

    @staticmethod
    def of(modules: Sequence[nn.Module]) -> "PolicyNetworks":
        """Stack the parameters and buffers of `modules`, which must have the same architecture."""
        modules = validate_value("policies", modules, list[nn.Module])
        try:
            parameters, buffers = torch.func.stack_module_state(modules)
        except (RuntimeError, KeyError) as error:
            raise InputError(f"the modules in `policies` must have the same architecture: {error}") from error
        if not parameters | buffers:
            raise InputError("the modules in `policies` have no parameters or buffers")
        return PolicyNetworks(deepcopy(modules[0]).eval(), parameters | buffers)

    @staticmethod
    @validate_arguments
    def sample_mlps(
        policy_count: Count, input_size: Count, output_size: Count, hidden_size: Count = 8, seed: GeneratorSeed = 0
    ) -> "PolicyNetworks":
        """Return `policy_count` networks with one hidden tanh layer, standard normal weights and no biases."""
        element_count = policy_count * hidden_size * (input_size + output_size)
        memory.check_memory_limit(element_count, "the policy set", "its size or `hidden`")
        with torch.device("meta"):
            module = nn.Sequential(
                nn.Linear(input_size, hidden_size, bias=False),
                nn.Tanh(),
                nn.Linear(hidden_size, output_size, bias=False),
            )
        generator = np.random.default_rng(seed)
        parameters = {
            name: torch.from_numpy(generator.standard_normal((policy_count, *parameter.shape)))
            for name, parameter in module.named_parameters()
        }
        return PolicyNetworks(module, parameters)

    @property
    def policy_count(self) -> int:
        """N, the number of policies."""
        return len(get_first_parameter(self.parameters))


def get_first_parameter(parameters: Parameters) -> Tensor:
    return next(iter(parameters.values()))


def select_parameters(parameters: Parameters, index: Tensor | slice, device: torch.device | None = None) -> Parameters:
    """Return the parameters of the policies at `index`, moved to `device` unless it is None."""
    return {name: stacked_parameter[index].to(device) for name, stacked_parameter in parameters.items()}


def compute_outputs(module: nn.Module, parameters: Parameters, observations: Tensor) -> Tensor:
    """Return the outputs [n, R, A] of n policies, each on its row of `observations` [n, R, ...]."""
    if observations.is_floating_point():
        observations = observations.to(get_first_parameter(parameters).dtype)

    def call_policy(policy_parameters: Parameters, policy_observations: Tensor) -> Tensor:
        return torch.func.functional_call(module, policy_parameters, (policy_observations,))

    return torch.vmap(call_policy)(parameters, observations)

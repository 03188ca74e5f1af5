"""PSRL (Osband, Russo and Van Roy, "(More) Efficient Reinforcement Learning via Posterior Sampling")."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchmdp.learner import Feedback, Learner, Task
from torchmdp.planning import greedy_policy
from torchmdp.settings import Positive
from torchmdp.tabular.estimation.gamma_sampler import sample_log_gamma
from torchmdp.tabular.estimation.layers import build_successor_mask, get_count_table_shape
from torchmdp.tensors import at
from torchmdp.utils.random_stream import RandomStream
from torchmdp.visits import add_at_visits


class PSRLState(NamedTuple):
    """The posterior. The step axis of its tables has length 1 if the steps are pooled."""

    allowed: Tensor
    successor_mask: Tensor
    """[H, 1, 1, S, 1] true for the states that exist after each step."""
    transition_concentrations: Tensor
    """[H, S, A, S, B] the Dirichlet parameters: the prior plus the transition counts."""
    loss_concentrations: Tensor
    """[H, S, A, B] the first beta parameter: the prior plus Σ ℓ."""
    reward_concentrations: Tensor
    """[H, S, A, B] the second beta parameter: the prior plus Σ (1 - ℓ)."""
    stream: RandomStream
    """The random stream [B] of the next episode's sample."""


class PSRL(Learner[PSRLState]):
    """Posterior sampling for i.i.d. losses: each episode uses the optimal policy of an MDP from the posterior."""

    name = "psrl"
    supports_delay = True
    uses_feedback_policy = False
    uses_features = False

    transition_prior: Positive = 1
    """The Dirichlet prior of each pair's transitions has this parameter, divided by S, for each successor."""
    loss_prior: Positive = 0.5
    """Both parameters of the beta prior of each pair's mean loss. A loss ℓ adds ℓ and 1 - ℓ to them."""
    pool_steps: bool = True
    """Share the posterior between the steps if the MDP is stationary."""

    def estimate_element_count(self, task: Task) -> int:
        step_count, state_count, action_count = get_count_table_shape(task, self.pool_steps)
        return super().estimate_element_count(task) + 16 * step_count * state_count * action_count * (state_count + 2)

    def init(self, task: Task) -> PSRLState:
        table_shape = get_count_table_shape(task, self.pool_steps)
        return PSRLState(
            allowed=task.allowed,
            successor_mask=build_successor_mask(task.allowed),
            transition_concentrations=task.zeros(*table_shape, task.states) + self.transition_prior / task.states,
            loss_concentrations=task.zeros(*table_shape) + self.loss_prior,
            reward_concentrations=task.zeros(*table_shape) + self.loss_prior,
            stream=task.stream,
        )

    def policy(self, state: PSRLState) -> Tensor:
        # Normalised gamma variates have the Dirichlet distribution, and the beta distribution if there are two.
        log_weights = sample_log_gamma(state.transition_concentrations, state.stream.fork(0))
        beta_parameters = torch.stack([state.loss_concentrations, state.reward_concentrations])
        log_loss_weights, log_reward_weights = sample_log_gamma(beta_parameters, state.stream.fork(1))
        mean_losses = (log_loss_weights - log_reward_weights).sigmoid()

        def compute_action_values(step: Tensor, next_values: Tensor) -> Tensor:
            transitions = torch.where(at(state.successor_mask, step), at(log_weights, step), -torch.inf).softmax(2)
            return at(mean_losses, step) + (transitions * next_values).sum(2)

        return greedy_policy(compute_action_values, state.allowed, mean_losses.shape[-1])

    def update(self, state: PSRLState, feedback: Feedback) -> PSRLState:
        ones, successors = torch.ones_like(feedback.losses), feedback.next_states
        return state._replace(
            transition_concentrations=add_at_visits(state.transition_concentrations, feedback, ones, successors),
            loss_concentrations=add_at_visits(state.loss_concentrations, feedback, feedback.losses),
            reward_concentrations=add_at_visits(state.reward_concentrations, feedback, 1 - feedback.losses),
            stream=feedback.stream,
        )

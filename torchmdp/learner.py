"""The learner protocol: immutable settings, and pure functions of a state.

Axes: H steps, S states, A actions, N policies, E episodes in one update, d features, B seeds.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import torch
from pydantic import model_validator
from torch import Tensor

from torchmdp.errors import InputError, SolverError
from torchmdp.feedback.model import FeedbackModel
from torchmdp.mdp.features import Features
from torchmdp.policy_sets.feature_means import FeatureMeans
from torchmdp.policy_sets.screening import Screener
from torchmdp.policy_sets.visitation import Visitation
from torchmdp.policy_sets.weights import Weights
from torchmdp.settings import Settings
from torchmdp.utils.random_stream import RandomStream
from torchmdp.utils.registry import get_name

DENSE_WEIGHT_ELEMENT_COUNT = 10
"""The estimated float64 elements for each entry of the weights [N, B], including temporaries."""

type DescribeSeed = Callable[[int], str]
"""Maps an index on the seed axis to a phrase for an error message, such as "for seed 3 of instance 0 in episode 7"."""


@dataclass(frozen=True)
class Task:
    """The argument of `Learner.init`: all inputs of a learner before the first episode."""

    allowed: Tensor
    """Boolean mask [H, S, A] of the allowed actions. A state with no allowed action does not exist at that step."""
    initial: Tensor
    """The initial state distribution [S, B]. B is 1 if all seeds share it."""
    features: Features
    """The feature map φ(s, a), with `table` [S, A, d] and `dimension` d. It is one-hot by default."""
    stationary: bool
    """Whether the uncorrupted MDP is the same at every step."""
    episodes: int
    """The setting `planned_episodes`, by default the number of episodes in the run. A run may exceed it."""
    seeds: int
    """B, the number of seeds in the batch."""
    stream: RandomStream
    """The random stream [B] for `init`."""
    transitions: Tensor | None = None
    """The uncorrupted transition probabilities [H, S, A, S, B], if `knows_transitions`. B may be 1."""
    loss_corruption: float = 0
    """The adversary's loss corruption budget, if `takes_corruption`."""
    transition_corruption: Tensor | float = 0
    """The adversary's transition corruption budget, if `takes_corruption`. Corral passes an estimate [B] per seed."""
    policies: Visitation | None = None
    """The policy set of a `PolicySetLearner`, without duplicates.

    `len(task.policies)` is N, `policy_indices` [N] are the indices in the user's list, and `compute_means()` returns
    the visitation features [N, H, d + 1], whose last entry is the constant 1. On a split set, it returns only the rows
    of this rank.
    """
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (immutable)
    """The device to which the engine moves the state. `init` runs on the CPU."""
    outcome_count: int | None = None
    """K, an upper bound on the number of successors of a pair, also under corruption. It determines table sizes."""
    feedback_model: FeedbackModel = FeedbackModel()  # noqa: RUF009 (immutable)
    """The experiment's settings `delay` and `feedback`."""

    @property
    def horizon(self) -> int:
        """H, the number of steps in an episode."""
        return self.allowed.shape[0]

    @property
    def states(self) -> int:
        """S, the number of states."""
        return self.allowed.shape[1]

    @property
    def actions(self) -> int:
        """A, the number of actions."""
        return self.allowed.shape[2]

    def zeros(self, *shape: int) -> Tensor:
        """Return float64 zeros of shape [*shape, B]."""
        return self.initial.new_zeros(*shape, self.seeds)

    def constant(self, value: float) -> Tensor:
        """Return `value` as a 0-d float64 tensor. A constant stored in the state can change without recompilation."""
        return self.initial.new_full((), value)


class Feedback(NamedTuple):
    """The argument of `Learner.update`: the observations of one episode, or of E episodes for a `PolicySetLearner`."""

    states: Tensor
    """The state at each step: int64 [H, B], or [H, E, B] for a policy-set learner."""
    actions: Tensor
    """The action at each step, with the shape and dtype of `states`."""
    losses: Tensor
    """The loss in [0, 1] at each step: float64, with the shape of `states`."""
    next_states: Tensor
    """The state after each step, with the shape and dtype of `states`."""
    policy: Any
    """The value that `Learner.policy` returned for these episodes."""
    episode: Tensor
    """The number of episodes before this update, 0-d."""
    stream: RandomStream
    """The random stream [B] for this update."""
    chosen: Tensor | None = None
    """For a policy-set learner, the index [E, B] of the policy sampled in each episode, from 0 to N - 1."""
    played: Tensor | None = None
    """For a policy-set learner, a boolean mask [E]. `update` must ignore the episodes at which it is false: they are
    padding after the end of a round. It is all true if E is 1."""
    all_losses: Tensor | None = None
    """The loss [H, S, A, B] of every state-action pair, if `full_information`."""
    features: Tensor | None = None
    """In a simulator, the realised features and a constant 1, [d + 1, H, E, B]. States and actions are then 0."""


class Learner[State](Settings):
    """The base class of learners. It outputs a Markov policy and is updated after every episode.

    Annotated class attributes are its settings. Its state is a tensor or a named tuple of tensors, whose last axis is
    the seed. `policy` and `update` must not mutate a tensor or branch on a tensor's value, so that one definition runs
    eagerly, compiled and on CUDA.
    """

    name: ClassVar[str] = ""
    """The name in experiment files and results. The default is the class name."""
    paper_settings: ClassVar[dict[str, Any]] = {}
    """The defaults that `constants = "paper"` selects, by setting name."""
    full_information: ClassVar[bool] = False
    """Whether `Feedback.all_losses` is set."""
    uses_features: ClassVar[bool] = True
    """Whether the learner reads `Task.features`. If not, no encoder is trained for it and `misfit` is not reported."""
    takes_corruption: ClassVar[bool] = False
    """Whether `Task.loss_corruption` and `Task.transition_corruption` are set."""
    supports_delay: ClassVar[bool] = False
    """Whether `update` is valid for an episode of an earlier policy. A policy-set learner applies the delay itself."""
    supports_aggregate_feedback: ClassVar[bool] = False
    """Whether `update` reads only the sum of an episode's losses if `Task.feedback_model.is_aggregate`."""
    uses_feedback_policy: ClassVar[bool] = True
    """Whether `update` reads `Feedback.policy`. If not, a delayed episode is stored without it."""
    max_cpu_batch_size: ClassVar[int] = 256
    """The number of seeds above which a larger CPU batch has no higher throughput."""

    constants: Literal["practical", "paper"] = "practical"
    """Selects the defaults of the other settings: tuned values, or the paper's values."""

    @model_validator(mode="before")
    @classmethod
    def _apply_paper_constants(cls, raw_settings: Any) -> Any:
        uses_paper_constants = isinstance(raw_settings, dict) and str(raw_settings.get("constants")).lower() == "paper"
        return cls.paper_settings | raw_settings if uses_paper_constants else raw_settings

    @property
    def knows_transitions(self) -> bool:
        """Whether `Task.transitions` is set."""
        return False

    def estimate_element_count(self, task: Task) -> int:
        """Estimate the peak memory of one seed's update, in float64 elements. It determines the batch size."""
        return 16 * task.allowed.numel()

    def estimate_shared_element_count(self, task: Task) -> int:
        """Estimate the memory of a batch that is independent of its size, in float64 elements."""
        return 0

    @abstractmethod
    def init(self, task: Task) -> State:
        """Return the state before the first episode. This always runs eagerly."""

    @abstractmethod
    def policy(self, state: State) -> Any:
        """Return the action probabilities of the next episode, float64 [H, S, A, B]."""

    @abstractmethod
    def update(self, state: State, feedback: Feedback) -> State:
        """Return the state after `feedback`, with the same shapes and dtypes as `state`."""

    def diagnostics(self, state: State) -> dict[str, Tensor]:
        """Return metrics [B] by name, which are logged to TensorBoard as `learner/<name>` between chunks."""
        return {}

    def get_failure_residual(self, state: State) -> Tensor | None:
        """Return the residual [B] where a solver failed in the last update, and 0 elsewhere; None without a solver.

        A non-zero residual ends the run with a SolverError.
        """
        return None

    def check_solver(self, state: State, describe_seed: DescribeSeed) -> None:
        """Raise a SolverError for the first seed at which `get_failure_residual` is non-zero."""
        residual = self.get_failure_residual(state)
        if residual is not None and (residual != 0).any():
            seed_index = int((residual != 0).nonzero()[0])
            raise SolverError(
                f"the solver of {get_name(self)} did not converge {describe_seed(seed_index)}: its residual is "
                f"{residual[seed_index]:.3g}. Reduce the learning rate."
            )

    def pending(self, state: State) -> Tensor | None:
        """Return a mask [B] of the seeds that require `settle` before the next episode; None if it is unused."""
        return None

    def settle(self, state: State) -> State:
        """Run an infrequent, expensive computation, and return a state in which `pending` is false.

        This always runs eagerly, so it may branch on tensor values.
        """
        return state


def finish_update[State](learner: Learner[State], state: State, describe_seed: DescribeSeed) -> State | None:
    """Check the solver, and return the state after `settle`, or None if no seed is pending."""
    learner.check_solver(state, describe_seed)
    if (is_pending := learner.pending(state)) is None or not is_pending.any():
        return None
    state = learner.settle(state)
    if (is_pending := learner.pending(state)) is not None and is_pending.any():
        seed_index = int(is_pending.flatten().nonzero()[0])
        raise InputError(
            f"`pending` of {get_name(learner)} is still true after `settle` {describe_seed(seed_index)}; "
            "`settle` must return a state in which it is false"
        )
    return state


class HasWeights(Protocol):
    @property
    def weights(self) -> Weights:
        """The probability [N, B] of sampling each policy of the set."""


type Mixture = Tensor | HasWeights
"""A distribution over a policy set: the weights [N, B], or an object with them as `weights`."""


def get_weights(mixture: Mixture) -> Weights:
    return mixture if isinstance(mixture, Tensor) else mixture.weights


class PolicySetLearner[State](Learner[State]):
    """The base class of learners that output a distribution over the N policies of `Task.policies`.

    The engine samples each episode's policy from that distribution, and reports its index in `Feedback.chosen`.
    By default every update has one episode. To process E episodes in one update, keep the distribution constant for a
    block of episodes, and override `get_remaining_block_length` and `get_episodes_per_update`.
    """

    @abstractmethod
    def policy(self, state: State) -> Mixture:
        """Return the probability of each policy, float64 [N, B], or a named tuple with it as the field `weights`.

        `update` receives the result as `Feedback.policy`, so additional fields can contain intermediate values.
        """

    def estimate_element_count(self, task: Task) -> int:
        assert task.policies is not None
        policy_count = len(task.policies)
        return DENSE_WEIGHT_ELEMENT_COUNT * policy_count + 64 * task.horizon * self.get_episodes_per_update(
            policy_count
        )

    def get_remaining_block_length(self, state: State, episode: Tensor) -> Tensor:
        """Return the number of episodes (0-d) that remain in the current block, after `episode` episodes.

        The engine may split a block into several updates, so `policy` must return the same value until the block ends.
        """
        return torch.ones_like(episode)

    def get_episodes_per_update(self, policy_count: int) -> int:
        """Return the maximum E for a set of `policy_count` policies. It must affect only speed and rounding.

        A backend may use a smaller E, and `Agent` uses 1, so `update` must read E from the shapes of its feedback.
        """
        return 1

    def list_sharded_tensors(self, state: State) -> list[Tensor]:
        """Return the tensors of `state` that have one row for each policy of this rank's shard of a split set."""
        return []

    def compute_feature_means(self, state: State, mixture: Mixture) -> FeatureMeans | Tensor | None:
        """Return the mean features of `mixture`, if `state` determines them without a pass over a large set.

        For one-hot features, return the occupancy measure [H, S, A, B].
        """
        return None

    def build_screener(self, task: Task, state: State) -> Screener[State] | None:
        """Return the object that restricts `state`, the result of `init`, to a working set; None if there is none."""
        return None

    def needs_screening(self, state: State) -> Tensor | None:
        """Return a mask with a true entry if the working set of `state` may omit a policy; None if unscreened."""
        return None

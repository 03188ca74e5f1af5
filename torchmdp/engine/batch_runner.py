"""Runs one learner on one batch of seeds: selects a backend, and calls it for one chunk of episodes at a time."""

import weakref
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmdp.adversaries.base import MAX_EPISODE_COUNT, Adversary
from torchmdp.backends.base import Backend, CompilationError, LogMessage, run_program
from torchmdp.backends.cpu_inductor.backend import InductorBackend
from torchmdp.backends.eager import EagerBackend
from torchmdp.backends.selection import Engine, list_backends, select_backend, should_compile
from torchmdp.engine import batch_checkpoint, policy_checks
from torchmdp.engine.batch_metrics import BatchMetrics
from torchmdp.engine.batch_setup import BatchSetup, SeedTuple
from torchmdp.engine.deferred_optimum import DeferredOptimum
from torchmdp.engine.episode_loop import EpisodeLoop
from torchmdp.engine.episode_sampler import get_episode_sampler
from torchmdp.engine.loop_state import LoopState
from torchmdp.engine.working_set import get_next_shrink_episode, is_shrink_episode
from torchmdp.errors import InputError
from torchmdp.feedback.delayed_learner import adapt_learner
from torchmdp.feedback.model import FeedbackModel
from torchmdp.learner import Learner, PolicySetLearner, finish_update
from torchmdp.mdp import MDP
from torchmdp.policy_sets.occupancy import MAX_SMALL_SET_SIZE
from torchmdp.policy_sets.policy_set import AllPolicies, PolicyClass, PolicySet
from torchmdp.regret.corruptions import CorruptionLog
from torchmdp.regret.metrics import ComparatorTransitions
from torchmdp.utils.pytrees import map_tensors
from torchmdp.utils.registry import get_name

_EXAMPLE_EPISODE_COUNT = 8
_MIN_COMPILED_SCREENED_COST = 2**21
"""The value of N √K above which the eager run time on a screened set exceeds the compilation time."""
_MAX_RETAINED_POLICY_COUNT = 2**22
"""For a larger set, the buffers of the compiled loop are freed before a screening, to reduce the peak memory."""
_MAX_FUSED_WORKING_SET_SIZE = 2**13
"""On CUDA, a larger working set runs eagerly, and a Triton kernel computes the pass over its policies."""


class _ChunkFunction(NamedTuple):
    run_chunk: Callable[[LoopState], LoopState]
    empty_log: CorruptionLog | None


class BatchRunner:
    """The host loop and the mutable state of one batch.

    Args:
        mdp: the result of `adversary.prepare`. Its tensors may contain a different instance for each seed.
        episodes: the setting `planned_episodes`, which the learner and the adversary receive.
        seeds: the seed tuple of each seed of the batch.
        policies: the set from which a policy-set learner samples. Other learners ignore it.
        comparator: the policies that regret is measured against; by default all Markov policies.
        comparator_transitions: the transitions under which the best policy of `comparator` is selected.
    """

    def __init__(
        self,
        mdp: MDP,
        learner: Learner[Any],
        adversary: Adversary[Any] | None = None,
        *,
        episodes: int,
        seeds: Sequence[SeedTuple],
        policies: PolicySet | None = None,
        comparator: PolicyClass | None = None,
        comparator_transitions: ComparatorTransitions = "actual",
        device: torch.device | str = "cpu",
        feedback_model: FeedbackModel = FeedbackModel(),  # noqa: B008 (immutable)
    ) -> None:
        learner = adapt_learner(learner, feedback_model)
        self.mdp, self.episode_count, self.seeds, self.device = mdp, episodes, seeds, torch.device(device)
        loop = EpisodeLoop(learner, adversary, _get_episodes_per_update(learner, policies), get_episode_sampler(mdp))
        self._setup = BatchSetup(
            loop=loop,
            mdp=mdp,
            seeds=seeds,
            episode_count=episodes,
            policies=policies if isinstance(learner, PolicySetLearner) else None,
            comparator=AllPolicies() if comparator is None else comparator,
            comparator_transitions=comparator_transitions,
            device=self.device,
            feedback_model=feedback_model,
        )
        state, self._first_move, corruption_scope, self.working_set = self._setup.build_state()
        self.loop = replace(loop, corruption_scope=corruption_scope)
        self.state = self._initial_state = state
        self._initial_versions = batch_checkpoint.get_tensor_versions(state)
        self.episode = 0
        self._metrics = BatchMetrics(self._setup, state, self._first_move)
        has_lazy_comparator = isinstance(state.comparator, PolicySet) and state.comparator.is_lazy
        self._omits_comparator = has_lazy_comparator and corruption_scope != "transitions"
        self._deferred_optimum = None
        if self._omits_comparator and adversary is not None and state.comparator is not None:
            build_mdp = partial(adversary.world, state.adversary, state.clean)
            self._deferred_optimum = DeferredOptimum(state.comparator, build_mdp)
        has_transition_history = corruption_scope == "transitions" and state.regret_sums.policy_losses is None
        self._should_log_moves = has_transition_history or self._deferred_optimum is not None
        self.compile_loop([EagerBackend()], print)

    def start_engine(self, engine: Engine, log_message: LogMessage, pinned_backend: str | None = None) -> None:
        """Select the backend for `engine`, or the `pinned_backend` of a checkpoint."""
        if self.working_set is None and _is_sharded(self.restrict_state(self.state)):
            if engine == "compiled":
                raise InputError('engine is "compiled", but the policy set is split over ranks; set engine = "eager"')
        elif engine != "auto" or pinned_backend or self.device.type != "cpu" or self._should_compile():
            self.compile_loop(list_backends(engine, self.device, pinned_backend), log_message)

    def compile_loop(self, backends: list[Backend], log_message: LogMessage) -> None:
        """Switch to the first of `backends` that compiles the loop. Other working sets are compiled on first use."""
        self.backend, self._backends, self._log_message = backends[0], backends, log_message
        self._chunk_functions: dict[int | None, _ChunkFunction] = {}
        self._update_working_set()
        self._get_chunk_function()

    def build_program(self, backend: Backend) -> tuple[EpisodeLoop, LoopState]:
        """Return the loop with the tiling of `backend`, and the state for a short example chunk."""
        corruption_log = self._allocate_log(backend)
        stop_episode = self.episode + _EXAMPLE_EPISODE_COUNT
        if self.episode < self.episode_count:  # `episode` may exceed `planned_episodes`
            stop_episode = min(stop_episode, self.episode_count)
        if corruption_log is not None:  # backends end a chunk at different episodes when the log is full
            stop_episode = min(stop_episode, corruption_log.compute_max_stop_episode(self.episode))
        # A chunk function retains the loop, so a strong reference would delay freeing the runner's tensors.
        log_capacity = corruption_log.capacity if corruption_log else 0
        single_seed_factory = partial(BatchRunner._build_single_seed_state, weakref.proxy(self), log_capacity)
        loop = replace(
            self.loop.apply_tiling(backend.get_tiling(len(self.seeds))), single_seed_factory=single_seed_factory
        )
        return loop, self._build_chunk_state(stop_episode, stop_episode, corruption_log)

    def run_until_episode(self, stop_episode: int, pause_episode: int = MAX_EPISODE_COUNT) -> None:
        """Run until `stop_episode` episodes are complete, or until a round ends at `pause_episode` or later."""
        if self.episode == 0:
            self.loop.learner.check_solver(self.state.learner, partial(self._describe_seed, self.state.episode))
        while self.episode < min(stop_episode, pause_episode):
            chunk_function = self._get_chunk_function()
            chunk_stop_episode = (
                min(stop_episode, get_next_shrink_episode(self.episode)) if self.working_set else stop_episode
            )
            chunk_state = self._build_chunk_state(chunk_stop_episode, pause_episode, chunk_function.empty_log)
            self._store_chunk_result(chunk_function.run_chunk(chunk_state))
            del chunk_function, chunk_state  # frees their memory before the next working set is allocated
            self._update_working_set()

    def compute_metrics(self) -> Tensor:
        """Return the metrics [4, B] of `METRIC_NAMES`, in the user's units and on the batch's device."""
        policy_checks.check_user_outputs(self.loop, self.state, self.episode, len(self.seeds))
        self.state = self._metrics.update_search(self.state, self.episode)
        self._metrics.final_comparator.add_record(
            self.episode, self.state.regret_sums, self._metrics.corruption_history
        )
        return self._metrics.compute_metrics(self.state, self.episode)

    def compute_diagnostics(self) -> dict[str, Tensor]:
        """Return the diagnostics, float64 [B], by metric tag."""
        diagnostics = self._metrics.compute_diagnostics(self.state, self.episode)
        if self.working_set is not None:
            policy_count = self.working_set.policy_count
            diagnostics["learner/working_set_size"] = torch.full_like(
                self.state.regret_sums.expected_loss, policy_count
            )
        return diagnostics

    def export_policy(self) -> dict[str, Tensor]:
        """Return the next episode's `policy` [H, S, A, B], and a policy-set learner's `weights`."""
        return self._metrics.export_policy(self.restrict_state(self.state))

    def export_final_comparator_regret(self) -> dict[str, Tensor]:
        """Return the regret at each `compute_metrics` call against the final best policy, if it is logged."""
        batch_metrics = self._metrics
        return batch_metrics.final_comparator.compute_regret(
            self.state.clean, batch_metrics.corruption_history, self.mdp.units.scale
        )

    def export_results(self) -> dict[str, Tensor]:
        """Return the tensors that are stored for a finished job."""
        return self.export_policy() | self.export_final_comparator_regret()

    def find_policy_error(self) -> str | None:
        """Return an error message if the next policy is not a valid distribution, and otherwise None."""
        return policy_checks.find_policy_error(self.loop.learner, self.state, len(self.seeds))

    def state_dict(self) -> dict[str, Any]:
        """Return the state that the episodes have changed, as dicts and lists of tensors."""
        batch_metrics = self._metrics
        state_dict = batch_checkpoint.build_state_dict(
            self.loop, self.state, self._initial_versions, batch_metrics.corruption_history
        )
        state_dict["final_comparator_records"] = copy(batch_metrics.final_comparator.records)
        if self.working_set is not None:
            state_dict["screenings"] = self.working_set.screener.state_dict()
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the `state_dict` of a runner that was constructed with the same arguments."""
        state_dict = batch_checkpoint.migrate_state_dict(state_dict, self.loop, self._initial_state)
        self.state = batch_checkpoint.restore_loop_state(state_dict, self._initial_state, self._infer_saved_keys)
        self.episode = int(self.state.episode)
        self._metrics = BatchMetrics(self._setup, self._initial_state, self._first_move)
        self._metrics.final_comparator.records = copy(state_dict.get("final_comparator_records"))
        batch_checkpoint.restore_moves(state_dict, self._metrics.corruption_history)
        if self.working_set is not None:
            self.working_set.screener.load_state_dict(state_dict["screenings"])

    def _store_chunk_result(self, state: LoopState) -> None:
        learner_state, regret_sums = state.learner, state.regret_sums
        if self.working_set is not None:
            learner_state = self.working_set.screener.expand_state(learner_state, self.state.learner)
        settled_state = finish_update(self.loop.learner, learner_state, partial(self._describe_seed, state.episode))
        if state.corruption_log is not None and self._deferred_optimum is not None:
            regret_sums = self._deferred_optimum.add_log(regret_sums, state.corruption_log)
        elif state.corruption_log is not None:
            self._metrics.corruption_history.add_log(state.corruption_log)
        self.state = self.state._replace(
            episode=state.episode,
            learner=learner_state if settled_state is None else settled_state,
            adversary=state.adversary,
            regret_sums=regret_sums,
        )
        self.episode = int(state.episode)

    def _update_working_set(self) -> None:
        if self.working_set is not None:
            if self.working_set.policy_count > _MAX_RETAINED_POLICY_COUNT and is_shrink_episode(self.episode):
                self._chunk_functions.pop(None, None)
            self.state = self.working_set.update_policies(self.state, self.episode)

    def restrict_state(self, state: LoopState) -> LoopState:
        """Return `state` without the policies that a chunk of episodes does not read."""
        if self._omits_comparator:
            state = state._replace(comparator=None)
        return state if self.working_set is None else self.working_set.restrict_state(state)

    def _get_chunk_function(self) -> _ChunkFunction:
        """Return the function for the current working set, and compile it on first use."""
        is_whole_set = self.working_set is None or self.working_set.screener.working_set is None
        working_set_size = None if self.working_set is None or is_whole_set else self.working_set.policy_count
        if not is_whole_set:
            self._chunk_functions.pop(None, None)  # it retains buffers with an entry for each policy
        if working_set_size not in self._chunk_functions:
            if self._can_compile_working_set():
                self.backend, run_chunk = select_backend(self._backends, self.build_program, self._log_message)
                self._backends = [self.backend]
            else:
                run_chunk = partial(run_program, self.loop.apply_tiling(self.backend.get_tiling(len(self.seeds))))
            self._chunk_functions[working_set_size] = _ChunkFunction(run_chunk, self._allocate_log(self.backend))
        return self._chunk_functions[working_set_size]

    def _can_compile_working_set(self) -> bool:
        """Return false if a round uses a collective operation or the Triton kernel."""
        state = self.restrict_state(self.state)
        if self.working_set is None or state.policies is None:
            return True
        if _is_sharded(state):
            return False
        return self.backend.name == InductorBackend.name or state.policies.policy_count <= _MAX_FUSED_WORKING_SET_SIZE

    def _build_single_seed_state(self, log_capacity: int) -> LoopState:
        policies = self.restrict_state(self.state).policies
        if policies is not None and policies.policy_count > MAX_SMALL_SET_SIZE:
            # One matrix product for the batch is then faster than a pass over the table for each seed.
            raise CompilationError(
                f"the set has {policies.policy_count:,} policies, and a fused kernel supports at most "
                f"{MAX_SMALL_SET_SIZE:,}"
            )
        return self._setup.build_single_seed_state(self.restrict_state, log_capacity)

    def _should_compile(self) -> bool:
        if self.working_set is not None:  # timing one round would increase the peak memory
            return self.working_set.policy_count * self.episode_count**0.5 > _MIN_COMPILED_SCREENED_COST
        loop, example_state = self.build_program(self.backend)
        run_iteration = partial(loop.run_iteration, self._clone_user_state(example_state))
        return should_compile(run_iteration, self.episode_count / loop.episodes_per_update)

    def _allocate_log(self, backend: Backend) -> CorruptionLog | None:
        if not self._should_log_moves:
            return None
        byte_count = backend.get_tiling(len(self.seeds)).corruption_log_bytes
        row_capacity = CorruptionLog.compute_capacity(self._first_move, len(self.seeds), byte_count)
        return CorruptionLog.from_move(self._first_move, row_capacity, self.device)

    def _build_chunk_state(
        self, stop_episode: int, pause_episode: int, corruption_log: CorruptionLog | None
    ) -> LoopState:
        return self.restrict_state(self.state)._replace(
            stop_episode=torch.full_like(self.state.episode, stop_episode),
            pause_episode=torch.full_like(self.state.episode, pause_episode),
            corruption_log=corruption_log,
        )

    def _infer_saved_keys(self) -> list[str]:
        """Return the keys that formats 1 and 2 store: those of the tensors that an iteration changes."""
        _, example_state = self.build_program(EagerBackend())
        return batch_checkpoint.list_changed_keys(self.loop, self._clone_user_state(example_state), self._initial_state)

    def _clone_user_state(self, state: LoopState) -> LoopState:
        """Return `state` with copies of the tensors that user code could mutate."""
        if self.loop.get_structure() is not None:
            return state
        learner_state, adversary_state = map_tensors(Tensor.clone, (state.learner, state.adversary))
        return state._replace(learner=learner_state, adversary=adversary_state)

    def _describe_seed(self, episode: Tensor, batch_index: int) -> str:
        _, instance_index, seed_index = self.seeds[batch_index]
        return f"for seed {seed_index} of instance {instance_index} in episode {int(episode)}"


def _is_sharded(state: LoopState) -> bool:
    """Return whether a round on `state` requires communication between ranks."""
    policy_classes = (state.policies, state.comparator)
    return any(
        isinstance(policy_class, PolicySet) and policy_class.shard.rank_count > 1 for policy_class in policy_classes
    )


def _get_episodes_per_update(learner: Learner[Any], policies: PolicySet | None) -> int:
    if not isinstance(learner, PolicySetLearner):
        return 1
    if policies is None:
        raise InputError(f"{get_name(learner)} requires a policy set, but `policies` is None")
    # Padding episodes amortise a pass over a large set, but a simulated episode is too expensive for that.
    return learner.get_episodes_per_update(policies.policy_count if policies.samples is None else 1)

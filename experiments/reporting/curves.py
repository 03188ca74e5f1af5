"""The results of one learner at one sweep point."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from torchmdp.experiments.reporting.statistics import Estimate, estimate_growth_exponent, estimate_mean
from torchmdp.experiments.storage.job_progress import JobStatus
from torchmdp.experiments.storage.manifest import SeriesMetadata
from torchmdp.regret.metrics import LOWER_BOUND_METRIC, METRIC_NAMES

Misfit = dict[str, float]

FINAL_COMPARATOR_METRIC = "final_comparator_regret"
RETURN_METRIC = "return"
_FINAL_EPISODE_FRACTION = 0.1
_ROUNDING_TOLERANCE = 1e-10
"""A regret below this fraction of the cumulative value is rounding error, and has no growth exponent."""


@dataclass(frozen=True)
class Curves:
    """The results of one learner at one sweep point.

    `regret`, `clean_regret`, `dynamic_regret` and `value` are cumulative, in the user's units, and of shape
    [instance, seed, record].
    """

    label: str
    """The learner's `label`, which defaults to its name."""
    point: int
    """The index into `Results.points`."""
    settings: dict[str, Any]
    """The resolved settings of the learner, its adversary, environment and policy set, as JSON data."""
    instances: list[int]
    """The instance indices along the instance axis."""
    seeds: list[int]
    """The seed indices along the seed axis."""
    episodes: Tensor
    """The episodes [record] at which the metrics were recorded."""
    regret: Tensor
    """The regret against the best fixed policy for the episodes up to each record. It can be negative."""
    clean_regret: Tensor
    """The regret of the same policies on the uncorrupted MDP, against the best policy of that MDP."""
    dynamic_regret: Tensor
    """The regret against the best policy of each episode."""
    value: Tensor
    """The cumulative expected reward or loss."""
    final_comparator_regret: Tensor | None
    """The regret at each record against the best fixed policy for all episodes. It requires a finished run with an
    adversary and `comparator_transitions = "uncorrupted"`."""
    diagnostics: dict[str, Tensor]
    """The diagnostics by TensorBoard tag, such as "learner/phase", each [instance, seed, record]."""
    policy: Tensor | None
    """The final policy [instance, seed, H, S, A] of a finished run on a finite MDP."""
    objective: str
    """Either "reward" or "loss"."""
    optimal_value: float | None
    """The best value of an uncorrupted episode among the comparator's policies, averaged over instances. If it is
    unknown, it is None, the three regret metrics are NaN, and `value` sums the observed returns."""
    misfit: Misfit | None
    """The "rms" and "max" residual of a linear fit of a step's mean reward to the features, in the user's units."""
    seconds: float
    """The running time, excluding start-up and compilation."""
    engine: str | None
    """Either "eager" or "compiled"."""
    backend: str | None
    """The name of the backend that ran the episodes, such as "cpu_inductor"."""
    _final_policies: list[dict[str, Tensor] | None] = field(repr=False)
    _run_indices: Tensor = field(repr=False)

    @cached_property
    def weights(self) -> Tensor | None:
        """The final distribution [instance, seed, N] of a policy-set learner, indexed like the user's policy array."""
        final_policies = [final_policy and _expand_weights(final_policy) for final_policy in self._final_policies]
        return _gather_final_tensors(final_policies, "weights", self._run_indices)

    @property
    def is_lower_bound(self) -> bool:
        """Whether the comparator policy is the result of a local search, so that `regret` is a lower bound."""
        return LOWER_BOUND_METRIC in self.diagnostics and bool(self.diagnostics[LOWER_BOUND_METRIC].any())

    @property
    def has_regret(self) -> bool:
        """Whether the optimal value is known, so that regret is defined."""
        return self.optimal_value is not None

    @property
    def returns(self) -> Tensor:
        """The mean value [instance, seed, record] of an episode since the previous record: the metric "return"."""
        return pad(self.value, (1, 0)).diff() / pad(self.episodes, (1, 0)).diff()

    @property
    def final_returns(self) -> Tensor:
        """The mean value [instance, seed] of an episode in the last tenth of the episodes, rounded up to a record."""
        episodes, values = pad(self.episodes, (1, 0)), pad(self.value, (1, 0))
        first_index = int((episodes <= (1 - _FINAL_EPISODE_FRACTION) * int(episodes[-1])).sum()) - 1
        return (values[..., -1] - values[..., first_index]) / (episodes[-1] - episodes[first_index])

    def get_metric(self, name: str) -> Tensor | None:
        """Return the metric or the diagnostic `name` as [instance, seed, record], or None if it was not recorded."""
        if name == RETURN_METRIC:
            return self.returns
        if name.endswith("regret") and name not in self.diagnostics and not self.has_regret:
            return None
        if name == FINAL_COMPARATOR_METRIC:  # without an adversary, the best policy is the same at all records
            return self.final_comparator_regret if self.settings["adversary"] else self.regret
        return getattr(self, name) if name in METRIC_NAMES else self.diagnostics.get(name)

    def summary(self) -> dict[str, Any]:
        """Return the statistics at the last record: one entry of `learners` in summary.json."""
        return dict(self._summary)

    @cached_property
    def _summary(self) -> dict[str, Any]:
        means_by_metric = {name: estimate_mean(getattr(self, name)[..., -1]) for name in METRIC_NAMES}
        summary = {
            "label": self.label,
            "name": self.settings["name"],
            "point": self.point,
            "episodes": int(self.episodes[-1]),
            "runs": len(self.instances) * len(self.seeds),
            **{f"{name}_mean": mean.value for name, mean in means_by_metric.items()},
            **{f"{name}_interval": mean.half_width for name, mean in means_by_metric.items()},
            **self._summarise_regret(),
            "objective": self.objective,
            "optimal_value": self.optimal_value,
            "misfit": self.misfit,
            "seconds": self.seconds,
            "engine": self.engine,
            "backend": self.backend,
        }
        if self.has_regret:
            return summary
        return summary | {key: None for key in summary if "regret" in key} | self._summarise_returns()

    def _summarise_regret(self) -> dict[str, Any]:
        final_regret = self.regret[..., -1]
        growth_exponent, growth_half_width = self._estimate_growth_exponent() or (None, None)
        standard_error = self.diagnostics.get("regret/standard_error")
        return {
            "regret_std": final_regret.std().item() if final_regret.numel() > 1 else 0.0,
            "regret_median": final_regret.quantile(0.5).item(),
            "regret_worst": final_regret.max().item(),
            **self._identify_worst_run(final_regret),
            "growth_exponent": growth_exponent,
            "growth_exponent_interval": growth_half_width,
            "regret_is_lower_bound": self.is_lower_bound,
            "regret_standard_error": None if standard_error is None else standard_error[..., -1].mean().item(),
        }

    def _summarise_returns(self) -> dict[str, Any]:
        final_returns = self.final_returns
        mean, half_width = estimate_mean(final_returns)
        return {
            "return_mean": mean,
            "return_interval": half_width,
            "return_median": final_returns.quantile(0.5).item(),
            "return_worst": final_returns.min().item(),
            **self._identify_worst_run(-final_returns),
        }

    def _identify_worst_run(self, costs: Tensor) -> dict[str, int]:
        """Return the instance and the seed with the highest of `costs` [instance, seed]."""
        instance_index, seed_index = divmod(int(costs.argmax()), len(self.seeds))
        return {"worst_instance": self.instances[instance_index], "worst_seed": self.seeds[seed_index]}

    def minus(self, other: "Curves") -> dict[str, Any] | None:
        """Return the mean and the 95% half-width of the paired difference in final regret, `self` - `other`.

        Return None if the instances, the seeds or the last recorded episodes differ, or if regret is not defined.
        """
        if not (self.has_regret and other.has_regret):
            return None
        if (self.instances, self.seeds) != (other.instances, other.seeds) or self.episodes[-1] != other.episodes[-1]:
            return None
        difference = estimate_mean(self.regret[..., -1] - other.regret[..., -1])
        return {"difference_mean": difference.value, "difference_interval": difference.half_width}

    def _estimate_growth_exponent(self) -> Estimate | None:
        """Return the growth exponent of `regret` over the records from T // 4 to T."""
        if self.regret[..., -1].mean() <= _ROUNDING_TOLERANCE * self.value[..., -1].abs().mean():
            return None
        first_index = int(torch.searchsorted(self.episodes, self.episodes[-1] // 4))
        return estimate_growth_exponent(self.episodes[first_index:], self.regret[..., first_index:])


def build_curves(
    series_metadata: SeriesMetadata, job_statuses: list[JobStatus], record_episodes: list[int], misfit: Misfit | None
) -> Curves | None:
    """Return the curves of `series_metadata` at its first sweep point, or None if it has no record.

    For an unfinished series, the jobs and the record count are selected to maximise the number of included values.
    """
    if (record_count := _select_record_count(job_statuses)) == 0:
        return None
    job_statuses = [status for status in job_statuses if len(status.progress.records) >= record_count]
    run_grid, first_progress = _build_run_grid(job_statuses), job_statuses[0].progress
    records_by_job = [torch.stack(status.progress.records[:record_count], -1) for status in job_statuses]
    records = torch.cat(records_by_job, 1)[:, run_grid.run_indices]  # [metric, instance, seed, record]
    diagnostics = dict(zip(first_progress.metric_names, records, strict=True))
    regret_metrics = {name: diagnostics.pop(f"regret/{name}") for name in METRIC_NAMES}
    episodes = torch.tensor(record_episodes[:record_count])
    final_policies = [status.progress.final_policy for status in job_statuses]
    return Curves(
        label=series_metadata.label,
        point=series_metadata.point_indices[0],
        settings=series_metadata.settings,
        instances=run_grid.instances,
        seeds=run_grid.seeds,
        episodes=episodes,
        **regret_metrics,
        final_comparator_regret=_gather_final_comparator_regret(job_statuses, episodes, run_grid.run_indices),
        diagnostics=diagnostics,
        policy=_gather_final_tensors(final_policies, "policy", run_grid.run_indices),
        objective=series_metadata.objective,
        optimal_value=series_metadata.mean_optimal_value,
        misfit=misfit,
        seconds=sum(status.progress.seconds for status in job_statuses),
        engine=first_progress.engine,
        backend=first_progress.backend,
        _final_policies=final_policies,
        _run_indices=run_grid.run_indices,
    )


def _select_record_count(job_statuses: list[JobStatus]) -> int:
    def count_included_values(record_count: int) -> int:
        return record_count * sum(
            job.batch_size for job, progress in job_statuses if len(progress.records) >= record_count
        )

    return max({len(status.progress.records) for status in job_statuses}, key=count_included_values)


class _RunGrid(NamedTuple):
    instances: list[int]
    seeds: list[int]
    run_indices: Tensor
    """The indices [instance, seed] into the concatenated batch axes of the jobs."""


def _build_run_grid(job_statuses: list[JobStatus]) -> _RunGrid:
    """Return the seeds of the first instance, and the instances that have all of those seeds."""
    runs = [(instance, seed) for job, _ in job_statuses for instance in job.instances for seed in job.seeds]
    index_by_run = {run: index for index, run in enumerate(runs)}
    started_instances = list(dict.fromkeys(instance for instance, _ in runs))
    seeds = [seed for instance, seed in runs if instance == started_instances[0]]
    instances = [instance for instance in started_instances if all((instance, seed) in index_by_run for seed in seeds)]
    run_indices = torch.tensor([[index_by_run[instance, seed] for seed in seeds] for instance in instances])
    return _RunGrid(instances, seeds, run_indices)


def _gather_final_comparator_regret(
    job_statuses: list[JobStatus], episodes: Tensor, run_indices: Tensor
) -> Tensor | None:
    """Return `Curves.final_comparator_regret`, or None unless every job has recorded it up to `episodes[-1]`."""
    regret_by_job = []
    for _, progress in job_statuses:
        if progress.final_policy is None or FINAL_COMPARATOR_METRIC not in progress.final_policy:
            return None
        logged_episodes = progress.final_policy["final_comparator_episodes"][:, 0]
        if logged_episodes[-1] != episodes[-1] or not torch.isin(episodes, logged_episodes).all():
            return None
        regret_by_job.append(progress.final_policy[FINAL_COMPARATOR_METRIC][torch.isin(logged_episodes, episodes)].T)
    return torch.cat(regret_by_job)[run_indices]


def _expand_weights(final_policy: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return `final_policy` with the weights of all policies, if it has only those of a working set."""
    if "weight_indices" not in final_policy:
        return final_policy
    input_counts = final_policy["input_count"]
    zero_weights = torch.zeros(int(input_counts[0]), len(input_counts))
    return {"weights": zero_weights.scatter_(0, final_policy["weight_indices"], final_policy["weights"])}


def _gather_final_tensors(
    final_policies: list[dict[str, Tensor] | None], tensor_name: str, run_indices: Tensor
) -> Tensor | None:
    """Return `final_policy[tensor_name]` as [instance, seed, ...], or None if it is missing from a job.

    Weights of different lengths are padded with zeros. Return None if the policies have different shapes.
    """
    run_tensors: list[Tensor] = []
    for final_policy in final_policies:
        if final_policy is None or tensor_name not in final_policy:
            return None
        run_tensors += final_policy[tensor_name].unbind(-1)
    if tensor_name == "policy" and len({tensor.shape for tensor in run_tensors}) > 1:
        return None
    return pad_sequence(run_tensors, batch_first=True)[run_indices]

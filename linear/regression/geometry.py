"""A basis for the span of a policy set's features, and each policy's second moments in that basis."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torchmdp.learner import Task
from torchmdp.linear.regression.covariance import Basis, DenseBasis, DiagonalBasis
from torchmdp.linear.regression.moments import Moments, Precision
from torchmdp.linear.regression.whitening import compute_whitening_map
from torchmdp.mdp.features import OneHot
from torchmdp.policy_sets.visitation import ExactVisitation, Visitation
from torchmdp.utils.pytrees import map_tensors


class Geometry(NamedTuple):
    """The regression basis of a policy set, and the second moments of its policies."""

    basis: Basis
    moments: Moments
    rank: Tensor
    """0-d: D, the sum of the ranks of all steps, which replaces the paper's dH."""
    policy_indices: Tensor
    """[n] each local policy's index in the user's input."""

    def get_input_indices(self, policy_indices: Tensor) -> Tensor:
        """Return the indices in the user's input of `policy_indices`."""
        return self.moments.shard.select_rows(self.policy_indices, policy_indices)

    def compute_leverages(self, covariance: Tensor) -> Tensor:
        """Return each local policy's leverage as float64 [n, B], for the packed `covariance` [P, B]."""
        coefficients = self.basis.compute_leverage_coefficients(self.basis.invert_covariance(covariance))
        return self.moments.compute_float64_scores(coefficients)


def count_regression_steps(task: Task) -> int:
    """Return H, or 1 under aggregate feedback, whose one regression has the concatenated features of all steps."""
    return 1 if task.feedback_model.is_aggregate else task.horizon


def has_diagonal_covariance(task: Task, uses_realised_features: bool) -> bool:
    return uses_realised_features and isinstance(task.policies, ExactVisitation) and isinstance(task.features, OneHot)


def build_geometry(
    task: Task, uses_realised_features: bool, precision: Precision = "auto", is_screened: bool = False
) -> Geometry:
    """Return the geometry of `task.policies`, on the device of its tensors.

    The regressors are the visited features φ(s_h, a_h) if `uses_realised_features`, and otherwise their means φ_{π,h}.
    """
    visitation = task.policies
    assert visitation is not None
    if has_diagonal_covariance(task, uses_realised_features):
        basis: Basis = _build_diagonal_basis(task)
    else:
        basis = _build_whitened_basis(task, uses_realised_features)
    device = visitation.local_policy_indices.device
    basis = map_tensors(lambda tensor: tensor.to(device), basis)
    compute_rows, row_length = partial(_compute_rows, basis, visitation), len(basis.identity_covariance)
    moments = Moments.from_row_function(compute_rows, visitation.shard, row_length, precision, task.device, is_screened)
    rank = sum(_list_step_ranks(basis)) if isinstance(basis, DenseBasis) else row_length
    return Geometry(basis, moments, task.constant(rank).to(device), visitation.local_policy_indices)


def select_geometry(
    parent_geometry: Geometry, row_indices: Tensor, visitation: Visitation, needs_float64: bool
) -> Geometry:
    """Return the geometry of the policies at `row_indices` of `parent_geometry`, which have the `visitation`.

    The regressors must be realised features. The rows have the precision of `parent_geometry`, unless `needs_float64`.
    """
    basis, parent_moments = parent_geometry.basis, parent_geometry.moments
    is_double = needs_float64 or parent_moments.rows_float64 is not None
    can_copy_rows = parent_moments.shard.rank_count == 1 and is_double == (parent_moments.rows_float64 is not None)

    def get_rows(policy_slice: slice) -> Tensor:
        if can_copy_rows:
            return parent_moments.copy_rows(row_indices[policy_slice])
        return _compute_rows(basis, visitation, policy_slice)

    moments = Moments.from_row_function(
        get_rows,
        visitation.shard,
        parent_moments.row_length,
        "double" if is_double else "mixed",
        row_indices.device,
        is_screened=True,
    )
    return Geometry(basis, moments, parent_geometry.rank, visitation.local_policy_indices)


def _build_diagonal_basis(task: Task) -> DiagonalBasis:
    visitation = task.policies
    assert isinstance(visitation, ExactVisitation)
    is_reachable = visitation.shard.reduce_sum(visitation.compute_occupancy_sum().flatten()) > 0
    parameter_indices = (is_reachable.cumsum(0) - 1).clamp(min=0).view(task.allowed.shape)
    return DiagonalBasis(is_reachable.nonzero()[:, 0], parameter_indices)


def _build_whitened_basis(task: Task, uses_realised_features: bool) -> DenseBasis:
    visitation = task.policies
    assert visitation is not None
    if uses_realised_features:
        mean_features, second_moment_sum = None, visitation.compute_second_moment_sum()
    else:
        mean_features = _compute_mean_features(visitation, count_regression_steps(task))
        second_moment_sum = torch.einsum("nhi,nhj->hij", mean_features, mean_features)
    second_moments = visitation.shard.reduce_sum(second_moment_sum) / visitation.shard.policy_count
    # Whitening runs on the CPU, so that all devices use the same basis.
    whitening_maps = [compute_whitening_map(matrix.cpu()).to(matrix.device) for matrix in second_moments]
    return _build_dense_basis(task, mean_features, second_moments, whitening_maps)


def _compute_mean_features(visitation: Visitation, step_count: int) -> Tensor:
    """Return the mean features [n, H, d + 1], or [n, 1, H (d + 1)] if `step_count` is 1."""
    mean_features = visitation.compute_means()
    return mean_features.flatten(1)[:, None] if step_count == 1 else mean_features


def _build_dense_basis(
    task: Task, mean_features: Tensor | None, second_moments: Tensor, whitening_maps: list[Tensor]
) -> DenseBasis:
    """Return the basis that the `whitening_maps` define.

    Args:
        task: a task with a policy set.
        mean_features: [n, H, d + 1] of the local shard's policies, or None if the regressors are realised features.
        second_moments: [H, d + 1, d + 1] of the regressors, averaged over all policies. The last feature is 1.
        whitening_maps: [d + 1, rank] for each step.
    """
    visitation = task.policies
    assert visitation is not None
    ranks = [whitening_map.shape[1] for whitening_map in whitening_maps]
    padded_maps = torch.stack(
        [torch.nn.functional.pad(matrix, (0, max(ranks) - matrix.shape[1])) for matrix in whitening_maps]
    )
    pair_features = policy_means = None
    if mean_features is not None:
        policy_means = torch.einsum("nhd,hdr->nhr", mean_features, padded_maps)
    elif isinstance(visitation, ExactVisitation):
        pair_features = (visitation.feature_table @ padded_maps).view(*task.allowed.shape, max(ranks))
    # The whitened second moment is the identity, so the parameters of the constant function equal the mean feature.
    constant_parameters = torch.einsum("hd,hdr->rh", second_moments[:, -1], padded_maps)[..., None]
    shard = None if policy_means is None else visitation.shard
    return DenseBasis(pair_features, policy_means, padded_maps, constant_parameters, *_build_packing(ranks), shard)


def _build_packing(ranks: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    """Return `pack_indices`, `multiplicity` and `unpack_indices` of a `DenseBasis` whose steps have the `ranks`."""
    max_rank, horizon = max(ranks), len(ranks)
    triangle_indices = [torch.triu_indices(rank, rank) for rank in ranks]
    row_indices, column_indices = torch.cat(triangle_indices, 1)
    steps = torch.arange(horizon).repeat_interleave(torch.tensor([triangle.shape[1] for triangle in triangle_indices]))
    pack_indices = (row_indices * max_rank + column_indices) * horizon + steps
    multiplicity = (2.0 - (row_indices == column_indices).double())[:, None]
    unpack_indices = torch.full((max_rank, max_rank, horizon), len(steps))
    unpack_indices[row_indices, column_indices, steps] = unpack_indices[column_indices, row_indices, steps] = (
        torch.arange(len(steps))
    )
    return pack_indices, multiplicity, unpack_indices


def _list_step_ranks(basis: DenseBasis) -> list[int]:
    return (basis.unpack_indices[0] < len(basis.pack_indices)).sum(0).cpu().tolist()


def _compute_rows(basis: Basis, visitation: Visitation, policy_slice: slice) -> Tensor:
    """Return the packed second moments [k, P] in `basis` of the local policies in `policy_slice`."""
    slice_visitation = visitation.slice_policies(policy_slice)
    if isinstance(basis, DiagonalBasis):
        assert isinstance(slice_visitation, ExactVisitation)
        return slice_visitation.occupancy[:].flatten(1)[:, basis.pair_indices]
    step_count = len(basis.whitening_maps)
    mean_features = None if basis.policy_means is None else _compute_mean_features(slice_visitation, step_count)
    step_entries = []
    for step, (whitening_map, rank) in enumerate(zip(basis.whitening_maps, _list_step_ranks(basis), strict=True)):
        row_indices, column_indices = torch.triu_indices(rank, rank)
        left_map, right_map = whitening_map[:, row_indices], whitening_map[:, column_indices]
        if mean_features is None:
            step_entries.append(slice_visitation.compute_products(step, slice(None), left_map, right_map))
        else:
            step_entries.append((mean_features[:, step] @ left_map) * (mean_features[:, step] @ right_map))
    return torch.cat(step_entries, 1)

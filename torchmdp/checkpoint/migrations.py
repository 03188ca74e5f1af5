"""Migrates stored data of earlier format versions, with one function for each version step."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmdp.checkpoint.renamed_fields import find_current_key
from torchmdp.settings import Settings

FORMAT_VERSION = 6

Tensors = dict[str, Tensor]


class ImpliedSetting(NamedTuple):
    """The default of a setting in runs that started in format `last_version` or earlier.

    Add one to `IMPLIED_SETTINGS` for each new setting and each changed default. A value that is set explicitly, or
    by `constants = "paper"`, takes precedence.
    """

    last_version: int
    class_name: str
    """The name of a built-in class. The default also applies to subclasses that inherit it."""
    setting: str
    value: Any


IMPLIED_SETTINGS = [
    ImpliedSetting(2, "TopLevel", "comparator_transitions", "uncorrupted"),
    ImpliedSetting(2, "GymEnvironment", "discount", 1.0),
    ImpliedSetting(2, "FileEnvironment", "discount", None),
    ImpliedSetting(2, "FileEnvironment", "action_first", False),
    ImpliedSetting(2, "FTRLShannon", "optimism", "thesis"),
    ImpliedSetting(2, "FTRLShannon", "bonus", 0.1),
    ImpliedSetting(2, "FTRLShannon", "width", 0.1),
    ImpliedSetting(2, "UCBVI", "range_factor", 0.5),
    ImpliedSetting(2, "LSVIUCB", "bonus", 0.3),
    ImpliedSetting(3, "BoBW", "gap_test", "two-moment"),
    ImpliedSetting(3, "Hedge", "cutoff", None),
    ImpliedSetting(3, "BlockLearner", "screening", False),
    ImpliedSetting(3, "TopLevel", "planned_episodes", None),
    ImpliedSetting(3, "Corral", "doubling", False),
    ImpliedSetting(4, "LSVIUCB", "separate_actions", False),
]


def apply_implied_settings[Value](settings: Value, version: int) -> Value:
    """Return `settings` with the defaults of format `version`, also in nested settings such as Corral's `base`."""
    if version == FORMAT_VERSION or not isinstance(settings, Settings):
        return settings
    model_fields = type(settings).model_fields
    built_in_bases: dict[str, Any] = {
        base.__name__: base for base in type(settings).__mro__ if base.__module__.startswith("torchmdp.")
    }
    setting_updates = {
        implied_setting.setting: implied_setting.value
        for implied_setting in _list_implied_settings(version)
        if implied_setting.class_name in built_in_bases
        and implied_setting.setting not in settings.model_fields_set
        and model_fields[implied_setting.setting].default
        == built_in_bases[implied_setting.class_name].model_fields[implied_setting.setting].default
    }
    setting_updates |= {
        name: apply_implied_settings(value, version) for name, value in settings if isinstance(value, Settings)
    }
    return settings.model_copy(update=setting_updates) if setting_updates else settings


def list_changed_settings(stored: Any, current: Any, version: int, prefix: str = "") -> list[str]:
    """Return the dotted keys at which two JSON values differ. `stored` may omit the implied settings of `version`."""
    if isinstance(stored, list) and isinstance(current, list) and len(stored) == len(current):
        children = [(prefix, *element_pair) for element_pair in zip(stored, current, strict=True)]
    elif isinstance(stored, Mapping) and isinstance(current, Mapping):
        implied_pairs = [
            (implied_setting.setting, implied_setting.value) for implied_setting in _list_implied_settings(version)
        ]
        added_keys = [key for key, value in current.items() if key not in stored and (key, value) not in implied_pairs]
        children = [
            (f"{prefix}.{key}" if prefix else key, stored.get(key, ...), current.get(key, ...))
            for key in (*stored, *added_keys)
        ]
    else:
        return [] if stored == current else [prefix]
    changed_keys = (
        key
        for child_prefix, stored_child, current_child in children
        for key in list_changed_settings(stored_child, current_child, version, child_prefix)
    )
    return list(dict.fromkeys(changed_keys))


def _list_implied_settings(version: int) -> list[ImpliedSetting]:
    """Return the implied settings of format `version`, newest first, so that an older one takes precedence."""
    return sorted(
        (implied for implied in IMPLIED_SETTINGS if version <= implied.last_version),
        key=lambda implied: -implied.last_version,
    )


def migrate_tensors(saved_tensors: Tensors, initial_tensors: Tensors, version: int) -> Tensors:
    """Convert `saved_tensors` from format `version` to the current one. `initial_tensors` are those of a new state."""
    for source_version in range(version, FORMAT_VERSION):
        saved_tensors = _TENSOR_MIGRATIONS[source_version](saved_tensors, initial_tensors)
    return saved_tensors


def _migrate_tensors_from_1(saved_tensors: Tensors, initial_tensors: Tensors) -> Tensors:
    """Add UCBVI's `visits`, the sums of its `moves`."""
    transition_counts_by_visit_key = {
        key.removesuffix("moves") + "visits": tensor for key, tensor in saved_tensors.items() if key.endswith(".moves")
    }
    initial_by_saved_key = {
        key: initial_tensors[current_key]
        for key in saved_tensors | transition_counts_by_visit_key
        if (current_key := find_current_key(key, initial_tensors)) in initial_tensors
    }
    visit_counts = {
        key: transition_counts.sum(3)
        for key, transition_counts in transition_counts_by_visit_key.items()
        if key in initial_by_saved_key and key not in saved_tensors and transition_counts.dim() == 5
    }
    return saved_tensors | visit_counts


def _migrate_tensors_from_2(saved_tensors: Tensors, _initial_tensors: Tensors) -> Tensors:
    """Remove the bounds of the last chunk and the empty corruption log."""
    removed_prefixes = (".stop", ".rounds_left", ".moves.")
    return {key: tensor for key, tensor in saved_tensors.items() if not key.startswith(removed_prefixes)}


def _migrate_keys_from_3[Value](saved_values: dict[str, Value], current_keys: Collection[str]) -> dict[str, Value]:
    """Apply `RENAMED_FIELDS` to the keys."""
    return {find_current_key(key, current_keys): value for key, value in saved_values.items()}


def _migrate_tensors_from_4(saved_tensors: Tensors, initial_tensors: Tensors) -> Tensors:
    """Replace the Gram matrix of a `DenseRegression` by its inverse and the leverages, and add a block axis."""
    migrated_tensors = _migrate_keys_from_4(saved_tensors, initial_tensors)
    for prefix in _list_regression_prefixes(saved_tensors, initial_tensors):
        features = saved_tensors.get(f"{prefix}features", initial_tensors[f"{prefix}features"]).cpu()
        inverse_gram = torch.linalg.inv(saved_tensors[f"{prefix}gram"].cpu().movedim(3, 1))
        inverse_gram = (inverse_gram + inverse_gram.mT) / 2  # rank-one updates never reduce an asymmetry
        leverages = torch.einsum("sai,hbij,saj->hsab", features, inverse_gram, features)
        migrated_tensors[f"{prefix}inverse_gram"] = inverse_gram.movedim(1, 3)[:, None].contiguous()
        migrated_tensors[f"{prefix}leverages"] = leverages.contiguous()
        for key in migrated_tensors.keys() & {f"{prefix}loss_sums", f"{prefix}successor_sums"}:
            migrated_tensors[key] = migrated_tensors[key].unsqueeze(-3)
    return migrated_tensors


def _migrate_keys_from_4[Value](saved_values: dict[str, Value], current_keys: Collection[str]) -> dict[str, Value]:
    """Replace the key `gram` of each `DenseRegression` by two keys with its value, and remove obsolete keys."""
    for prefix in _list_regression_prefixes(saved_values, current_keys):
        new_values = dict.fromkeys((f"{prefix}inverse_gram", f"{prefix}leverages"), saved_values[f"{prefix}gram"])
        saved_values = new_values | {
            key: value for key, value in saved_values.items() if key in current_keys or not key.startswith(prefix)
        }
    return saved_values


def _list_regression_prefixes(saved_keys: Collection[str], current_keys: Collection[str]) -> list[str]:
    """Return the common key prefix of the tensors of each `DenseRegression` of format 4."""
    prefixes = [key.removesuffix("gram") for key in saved_keys if key.endswith(".regression.gram")]
    return [
        prefix for prefix in prefixes if f"{prefix}gram" not in current_keys and f"{prefix}leverages" in current_keys
    ]


def _migrate_tensors_from_5(saved_tensors: Tensors, initial_tensors: Tensors) -> Tensors:
    """Replace a policy set's constant moments, which have another layout in format 1, or the rows of rank 0."""
    return {
        key: initial_tensors.get(key, tensor) if ".geometry.moments." in key else tensor
        for key, tensor in saved_tensors.items()
    }


def _migrate_screening_from_5(screening: list[Tensor]) -> list[Tensor]:
    """Repeat the score of a `Screening` of `BoBW`, which has two scores for each seed."""
    policy_indices, coefficients, max_excluded_score, block_start = screening
    return [policy_indices, torch.stack([coefficients] * 2, 1), torch.stack([max_excluded_score] * 2), block_start]


_TENSOR_MIGRATIONS: dict[int, Callable[[Tensors, Tensors], Tensors]] = {
    1: _migrate_tensors_from_1,
    2: _migrate_tensors_from_2,
    3: _migrate_keys_from_3,
    4: _migrate_tensors_from_4,
    5: _migrate_tensors_from_5,
}


def migrate_keys[Value](
    saved_values: dict[str, Value], current_keys: Collection[str], version: int
) -> dict[str, Value]:
    """Return `saved_values`, which is indexed by the state keys of format `version`, with the current keys."""
    return _migrate_keys_from_3(saved_values, current_keys) if version <= 3 else saved_values


def migrate_runner_state(state: dict[str, Any], initial_tensors: Tensors) -> dict[str, Any]:
    """Return a `BatchRunner.state_dict` in the current format. Before format 3, `keys` and `non_tensors` are None."""
    version = state["format_version"]
    if version <= 3:
        state = {
            "keys": _migrate_keys_from_3(state["keys"], initial_tensors) if version == 3 else None,
            "non_tensors": state.get("non_tensors"),
            "loop_state": state["position"],
            "corruptions": [
                torch.stack(move_tensors)
                for move_tensors in zip(*state["moves"], strict=True)
                if isinstance(move_tensors[0], Tensor)
            ],
            "corruption_episode_counts": state["counts"],
        }
    if version <= 4 and state["keys"] is not None:
        state = state | {"keys": _migrate_keys_from_4(state["keys"], initial_tensors)}
    if version <= 5 and "screenings" in state and ".learner.phase_state.epoch" in initial_tensors:
        state = state | {"screenings": list(map(_migrate_screening_from_5, state["screenings"]))}
    loop_state = migrate_tensors(state["loop_state"], initial_tensors, version)
    return state | {"format_version": version, "loop_state": loop_state}


def migrate_progress(fields: dict[str, Any], device: str, version: int) -> dict[str, Any]:
    """Return the fields of a `JobProgress` in the current format, except `state`: see `migrate_runner_state`."""
    fields = dict(fields)
    if version <= 2:
        fields["state"] = fields["state"] | {"format_version": version}
        engine, compiled_backend = fields.pop("engine"), "cpu_inductor" if device == "cpu" else "cuda_graph"
        fields["backend"] = compiled_backend if engine == "compiled" else engine
    if version <= 3:
        fields["final_policy"], fields["metric_names"] = fields.pop("strategy"), fields.pop("names")
    return fields


def migrate_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Return the content of experiment.json with the keys of the current format. `format_version` is unchanged."""
    version = manifest["format_version"]
    if version <= 2:
        manifest = manifest | {"origin_version": version, "digests": None, "original_settings": manifest["settings"]}
    episode_counts = dict.fromkeys(("episodes", "planned_episodes"), manifest["settings"]["episodes"])
    manifest = manifest | {  # formats 1 to 3 lack these keys
        "series": [episode_counts | {"event_index": index} | series for index, series in enumerate(manifest["series"])]
    }
    top_level_settings = [
        implied_setting
        for implied_setting in _list_implied_settings(version)
        if implied_setting.class_name == "TopLevel"
    ]
    return manifest | {
        "settings": {implied_setting.setting: implied_setting.value for implied_setting in top_level_settings}
        | manifest["settings"]
    }

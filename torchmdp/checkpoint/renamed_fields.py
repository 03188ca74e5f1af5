"""The state fields that format 4 renames. A checkpoint key is the path of field names that leads to a tensor."""

import re
from collections.abc import Collection
from itertools import product

RENAMED_FIELDS: dict[str, tuple[str, ...]] = {
    "clean": ("clean_loss",),
    "ledger": ("regret_sums",),
    "optimum": ("optimal_loss",),
    "places": ("policy_indices",),
    "played": ("expected_loss",),
    "ranks": ("rank_count",),
}
"""Maps a field name of format 3 to its new names, one for each state class that had it."""


def find_current_key(key: str, current_keys: Collection[str]) -> str:
    """Return the one of `current_keys` that the format 3 `key` became, or `key` if there is none.

    A key that is still current is never renamed, so the fields of a user's state keep their names.
    """
    segments = [(segment, *RENAMED_FIELDS.get(segment, ())) for segment in re.split(r"(\W+)", key)]
    return next((candidate for candidate in map("".join, product(*segments)) if candidate in current_keys), key)

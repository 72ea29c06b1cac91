"""Most columns have few different values, so plain Python can read each of them once."""

from collections.abc import Callable
from typing import Any

import polars as pl


def by_value(cells: pl.Series, read: Callable[[str], object], kind: Any) -> pl.Series:
    values = cells.drop_nulls().unique()
    if values.is_empty():
        return pl.Series([None] * len(cells), dtype=kind)
    meanings = pl.Series(list(map(read, values.to_list())), dtype=kind)
    return cells.replace_strict(values, meanings, default=None, return_dtype=kind)

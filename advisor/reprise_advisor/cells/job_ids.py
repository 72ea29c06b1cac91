"""Job ids: `12`, the array task `12_3`, the component `12+1`, and steps such as `12.batch`."""

import polars as pl

from reprise_advisor.cells.numbers import GROUPED

NO_TASK = -1
"""A component of a heterogeneous job counts down from here."""

_AS_NUMBER = rf"^(?:[0-9]+[.,]0+|{GROUPED})$"
_ROUNDED = r"^[0-9][.,]?[0-9]*[eE]\+?[0-9]+$"


def look_like_numbers(ids: pl.Series) -> bool:
    """Whether a spreadsheet has made `1234` into `1234.0` or `1,234`, which look like steps."""
    return ids.str.contains(_AS_NUMBER).any() and not ids.str.contains("^[0-9]{4,}$").any()


def restored(ids: pl.Expr) -> pl.Expr:
    whole = pl.when(ids.str.contains(f"^{GROUPED}$")).then(ids.str.replace_all("[^0-9]", ""))
    return whole.otherwise(ids.str.replace(r"^([0-9]+)[.,]0+$", "$1"))


def parsed(ids: pl.Series) -> pl.DataFrame:
    """`number` is null where the id was cut off or rounded."""
    text = pl.first()
    job, suffix = ids.str.split_exact(".", 1).struct.unnest()
    number, task = job.str.split_exact("_", 1).struct.unnest()
    frame = pl.DataFrame(
        {
            "number": number.cast(pl.UInt32, strict=False),
            "task": task.cast(pl.Int32, strict=False).set(task.is_null(), NO_TASK),
            "step": suffix.is_not_null(),
        }
    )
    # One digit before a point may be a rounded id.
    plain = frame["number"].is_not_null() & frame["task"].is_not_null() & (frame["number"] > 9)
    odd = (~plain).arg_true()
    if odd.is_empty():
        return frame
    parts = text.str.extract_groups(
        r"^([0-9]{1,10})(?:_([0-9]{1,9})|_\[.*|\+([0-9]{1,4}))?(?:[.,][^.,]*)?$"
    ).struct
    rounded = text.str.contains(_ROUNDED)
    component = NO_TASK - 1 - parts[2].cast(pl.Int32)
    rest = ids.gather(odd).to_frame()
    rest = rest.select(
        number=pl.when(~rounded).then(parts[0].cast(pl.UInt32, strict=False)),
        task=pl.coalesce(parts[1].cast(pl.Int32), component, NO_TASK).cast(pl.Int32),
        step=~rounded & text.str.contains(r"\.|^[0-9]+,[0-9]+$"),
    )
    return pl.DataFrame(frame[column].scatter(odd, rest[column]) for column in frame.columns)


def label(number: int | None, task: int) -> str | None:
    if number is None:
        return None
    if task == NO_TASK:
        return str(number)
    return f"{number}_{task}" if task >= 0 else f"{number}+{NO_TASK - 1 - task}"

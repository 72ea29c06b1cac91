"""Slurm's job states."""

import re

import polars as pl

_SHORT_NAMES = {
    "BOOT_FAIL": "BF",
    "CANCELLED": "CA",
    "COMPLETED": "CD",
    "COMPLETING": "CG",
    "CONFIGURING": "CF",
    "DEADLINE": "DL",
    "FAILED": "F",
    "NODE_FAIL": "NF",
    "OUT_OF_MEMORY": "OOM",
    "PENDING": "PD",
    "PREEMPTED": "PR",
    "REQUEUED": "RQ",
    "REQUEUE_FED": "RF",
    "REQUEUE_HOLD": "RH",
    "RESIZING": "RS",
    "REVOKED": "RV",
    "RUNNING": "R",
    "SPECIAL_EXIT": "SE",
    "STOPPED": "ST",
    "SUSPENDED": "S",
    "TIMEOUT": "TO",
}

STATE = pl.Enum(["UNKNOWN", *_SHORT_NAMES])
"""UNKNOWN is for an export without the column."""
INTERRUPTED = ["TIMEOUT", "PREEMPTED"]
UNFINISHED = ["PENDING", "RUNNING", "SUSPENDED", "STOPPED", "CONFIGURING", "COMPLETING"]


def state_of(text: str) -> str | None:
    """Also of `CANCELLED by 1234`, and of `OUT_OF_ME+`."""
    word = re.sub(r" BY\b.*", "", text.upper().removesuffix("+")).strip()
    for state, short in _SHORT_NAMES.items():
        if word in (state, short) or (text.endswith("+") and word[3:] and state.startswith(word)):
            return state
    return None

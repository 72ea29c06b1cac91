"""Writes out the losses that each tracker holds. Their own files are full of times and ids."""

import os
import struct
from pathlib import Path

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32768, struct.Struct("<IHB")
WHOLE, LAST = 1, 4


def records(log):
    """Of a file in LevelDB's log format, after wandb's own seven bytes."""
    at, record = 7, b""
    while at < len(log):
        if -at % BLOCK in range(1, HEADER.size):
            at += -at % BLOCK
            continue
        _, length, kind = HEADER.unpack_from(log, at)
        at += HEADER.size + length
        record += log[at - length : at]
        if kind in (WHOLE, LAST):
            yield Record.FromString(record)
            record = b""


# A job that goes back to before it opened its trackers opens new ones, named by the time.
events = max(Path("model/runs").glob("*/events.out.tfevents.*[0-9]"), key=os.path.getmtime)
with open("tensorboard.txt", "w") as out:
    for event in LegacyEventFileLoader(str(events)).Load():
        for value in event.summary.value:
            if value.tag == "train/loss":
                print(event.step, value.simple_value, file=out)

(run,) = Path("wandb/latest-run").glob("*.wandb")
with open("wandb.txt", "w") as out:
    for record in records(run.read_bytes()):
        row = {i.key or i.nested_key[0]: i.value_json for i in record.history.item}
        if "train/loss" in row:
            print(row["train/global_step"], row["train/loss"], file=out)

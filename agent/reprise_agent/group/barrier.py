"""A `Barrier` serves one try at a checkpoint or a restore, which all parts make or none.

A part that fails says so, and the others give up at their next barrier. One that cannot say so is
noticed by its silence: a step may take as long as it needs while its worker shows life.
"""

import contextlib
import math
import os
import re
import threading
import time
from collections.abc import Iterator
from typing import Self

from reprise_agent.group.mailbox import ALIVE, ENDED, LOST, Mailbox, Posted, about, listed
from reprise_agent.store.protocol import Missing
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.units import format_duration
from reprise_proto.v1.group_pb2 import GroupNote

JOINED, FAILED = "joined", "failed"

_BEATS = 4
_SLOWEST = 2.5
"""Seconds between listings. A wait is at most a twentieth longer for pausing."""
_ROUND = re.compile(r"cut([0-9]+)-\w+")


def round_name(number: int) -> str:
    return f"cut{number}"


def round_of(topic: str) -> int:
    """0 if it is not a checkpoint's."""
    found = _ROUND.fullmatch(topic)
    return int(found[1]) if found else 0


def latest_round(posted: Posted, part: int) -> tuple[int, set[int]]:
    """Its number, and those who are waiting in it for this part."""
    number = max(map(round_of, posted), default=0)
    joined, failed = (posted[f"{round_name(number)}-{stage}"] for stage in (JOINED, FAILED))
    return number, set() if part in joined or failed else joined


class Pulses:
    """Whether parts show life, going by this node's clock alone."""

    def __init__(self, mailbox: Mailbox, silence: float) -> None:
        self._mailbox = mailbox
        self._silence = silence
        self._heard: dict[int, tuple[bytes, float]] = {}
        self.living: set[int] = set()
        """Those that have shown life since they were first asked about."""

    def is_silent(self, part: int) -> bool:
        """Counted from the first time that it is asked."""
        try:
            nonce = self._mailbox.read(ALIVE, part).nonce
        except Missing:
            nonce = b""
        if self._heard.setdefault(part, (nonce, time.monotonic()))[0] != nonce:
            self._heard[part] = nonce, time.monotonic()
            self.living.add(part)
        return time.monotonic() - self._heard[part][1] > self._silence


def show_life(mailbox: Mailbox) -> None:
    with contextlib.suppress(RepriseError):
        mailbox.post(ALIVE, GroupNote(nonce=os.urandom(8)))


class Barrier:
    def __init__(self, mailbox: Mailbox, name: str, silence: float) -> None:
        self.name = name
        self._mailbox = mailbox
        self._silence = silence
        self._pulses = Pulses(mailbox, silence)
        self._told = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error and not self._told:
            known = error if isinstance(error, RepriseError) else RepriseError(repr(error))
            with contextlib.suppress(RepriseError):  # Then its silence will tell.
                self.post(FAILED, about(known))

    def post(self, stage: str, note: GroupNote | None = None) -> None:
        self._mailbox.post(f"{self.name}-{stage}", note)

    def read(self, stage: str, part: int) -> GroupNote:
        return self._mailbox.read(f"{self.name}-{stage}", part)

    def who(self, stage: str) -> set[int]:
        return self._mailbox.look()[f"{self.name}-{stage}"]

    def reach(self, stage: str, note: GroupNote | None = None, within: float = math.inf) -> None:
        self.post(stage, note)
        self.wait(stage, self._mailbox.everyone, within)

    def wait(self, stage: str, parts: set[int], within: float = math.inf) -> None:
        """`within` is for parts that have yet to begin, and so show no life."""
        mailbox, topic, began = self._mailbox, f"{self.name}-{stage}", time.monotonic()
        listened = began
        while late := parts - (posted := mailbox.look())[topic]:
            for bad in (f"{self.name}-{FAILED}", LOST, ENDED):
                # A listing is no snapshot: a part may have done its step, and then left.
                if (gone := posted[bad] - {mailbox.index}) and parts - mailbox.look()[topic]:
                    self._told = True
                    raise mailbox.trouble(bad, min(gone))
            now = time.monotonic()
            if now - began > within:
                raise self._absent(late, f"did not come within {format_duration(within)}")
            if within == math.inf and now - listened > self._silence / _BEATS:
                listened = now
                if silent := set(filter(self._pulses.is_silent, late)):
                    raise self._absent(silent, f"was silent for {format_duration(self._silence)}")
            time.sleep(max(0.02 + len(mailbox.everyone) / 400, min((now - began) / 20, _SLOWEST)))

    def _absent(self, parts: set[int], how: str) -> RepriseError:
        return RepriseError(
            f'{listed(parts)} of "{self._mailbox.job}" {how}.',
            "Check that its node and its agent are up, and that it uses the same store.",
            Cause.UNAVAILABLE,
        )


@contextlib.contextmanager
def showing_life(mailbox: Mailbox, silence: float) -> Iterator[None]:
    over = threading.Event()

    def beat() -> None:
        while not over.wait(silence / _BEATS):
            show_life(mailbox)

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        over.set()

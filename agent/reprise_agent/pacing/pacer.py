"""Keeps one operation's rate at its share of the store, for as long as it lasts.

Leases are only ever touched in the background. If they fail or hang, the operation goes on at a
rate that is safe without them.

The worker's process ends with the operation, and a lease that it leaves holds the other writers
back. So the end waits for the withdrawal, unless the store has stopped answering.
"""

import math
import threading
import time
from collections.abc import Callable
from typing import Self

from reprise_agent.pacing.budget import Budget
from reprise_agent.pacing.lease_table import LeaseTable
from reprise_agent.pacing.leaseholder import Leaseholder, Periods, Wish
from reprise_agent.pacing.paced import Paced
from reprise_proto.errors import RepriseError

_PATIENCE_SECONDS = 3.0
_HUNG_SECONDS = 10.0
"""For one round, or the withdrawal. A busy store needs seconds, and is not to pass for hung."""


class Pacer:
    def __init__(
        self, paced: Paced, lease_table: LeaseTable, budget: Budget, wish: Callable[[], Wish]
    ):
        self.wait = math.inf
        """Seconds until its turn, as far as is known. 0 if it is on its own."""
        self._paced = paced
        self._lease_table = lease_table
        self._budget = budget
        self._wish = wish
        self._leaseholder = Leaseholder(lease_table, budget)
        self._over = threading.Event()
        self._busy_since: float | None = None
        self._rounds = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> Self:
        self._paced.rate = self._budget.blind_rate(1) / 100
        self._rounds.start()
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        while self._rounds.is_alive() and self._busy_for() < _HUNG_SECONDS:
            self._rounds.join(Periods().quick)

    def _run(self) -> None:
        pause = 0.0
        while not self._over.wait(pause):
            now = self._busy_since = time.monotonic()
            try:
                self._paced.rate, pause, self.wait = self._leaseholder.round(
                    now, self._wish(), self._paced.meter
                )
            except RepriseError:
                self._go_blind()
                pause = Periods().slow
            self._busy_since = None
        self._busy_since = time.monotonic()
        self._lease_table.withdraw()

    def _watch(self) -> None:
        while not self._over.wait(_PATIENCE_SECONDS / 3):
            if self._busy_for() > _PATIENCE_SECONDS:
                self._go_blind()

    def _busy_for(self) -> float:
        began = self._busy_since
        return 0.0 if began is None else time.monotonic() - began

    def _go_blind(self) -> None:
        self._paced.rate = self._budget.blind_rate(self._leaseholder.writers)
        self.wait = 0

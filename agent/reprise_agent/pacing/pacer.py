"""Keeps one operation's rate at its share of the store, for as long as it lasts.

Leases are only ever touched in the background. If they fail or hang, the operation goes on at a
rate that is safe without them.
"""

import math
import threading
import time
from collections.abc import Callable
from typing import Self

from reprise_agent.pacing.board import Board
from reprise_agent.pacing.budget import Budget
from reprise_agent.pacing.paced import Paced
from reprise_agent.pacing.tenant import Periods, Tenant, Wish
from reprise_proto.errors import RepriseError

_PATIENCE_SECONDS = 3.0
_WITHDRAW_SECONDS = 1.0


class Pacer:
    def __init__(self, paced: Paced, board: Board, budget: Budget, wish: Callable[[], Wish]):
        self.wait = math.inf
        """Seconds until its turn, as far as is known. 0 if it is on its own."""
        self._paced = paced
        self._board = board
        self._budget = budget
        self._wish = wish
        self._tenant = Tenant(board, budget)
        self._over = threading.Event()
        self._round_began: float | None = None
        self._rounds = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> Self:
        self._paced.rate = self._budget.blind_rate(1) / 100
        self._rounds.start()
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self._rounds.join(_WITHDRAW_SECONDS)

    def _run(self) -> None:
        pause = 0.0
        while not self._over.wait(pause):
            now = self._round_began = time.monotonic()
            try:
                self._paced.rate, pause, self.wait = self._tenant.round(
                    now, self._wish(), self._paced.meter
                )
            except RepriseError:
                self._go_blind()
                pause = Periods().slow
            self._round_began = None
        self._board.withdraw()

    def _watch(self) -> None:
        while not self._over.wait(_PATIENCE_SECONDS / 3):
            began = self._round_began
            if began is not None and time.monotonic() - began > _PATIENCE_SECONDS:
                self._go_blind()

    def _go_blind(self) -> None:
        self._paced.rate = self._budget.blind_rate(self._tenant.writers)
        self.wait = 0

"""Standing where the job would have stood: signals come here, and its status leaves from here."""

import contextlib
import os
import select
import signal
import struct
import threading
from dataclasses import dataclass

from reprise_proto.errors import RepriseError, shell_status
from reprise_shim import own_signals, signal_targets
from reprise_shim.deadline_watch import DeadlineWatch
from reprise_shim.scheduler import Scheduler
from reprise_shim.signals import INTERRUPTIONS, Signals, order_for_init
from reprise_shim.stop_strategy import StopStrategy
from reprise_shim.streams import Streams

_WAIT_STATUS = struct.Struct("i")
_SIGNALLING_SECONDS = 0.05


@dataclass(frozen=True)
class Exit:
    status: int
    """As a shell would report it."""

    interrupted: bool
    """The job did not come to its own end."""

    evicted: bool = False
    """It ended after a SIGTERM, which it may have had too. Then even 0 is not its own end."""


@dataclass
class StandIn:
    streams: Streams
    signals: Signals
    scheduler: Scheduler
    strategy: StopStrategy
    watch: DeadlineWatch
    over: threading.Event
    notify: int
    """The signal of `--notify`, or 0."""

    _interrupted: bool = False
    _evicted: bool = False
    _stopping: threading.Thread | None = None

    def wait(self, child: int | None) -> Exit:
        """Until the job is gone. `child` ends as init does, unless the job was restored."""
        events = select.poll()
        events.register(self.streams.status, select.POLLIN)
        events.register(self.signals.fd, select.POLLIN)
        while self.streams.status not in dict(events.poll()):
            for number in self.signals.take():
                self._signalled(number)
        self.over.set()
        told = os.read(self.streams.status, _WAIT_STATUS.size)
        own = os.waitpid(child, 0)[1] if child else signal.SIGKILL
        code = os.waitstatus_to_exitcode(_WAIT_STATUS.unpack(told)[0] if told else own)
        evicted = not self.notify and (self._evicted or self._signal_follows())
        self.signals.release_terminal()
        # A wrapper script passes on, as 128+N, the signal that killed its child.
        interrupted = code < 0 or code - 128 in INTERRUPTIONS or (self._interrupted and code > 0)
        return Exit(shell_status(code), interrupted or evicted, evicted)

    def _signal_follows(self) -> bool:
        """Whoever signals every process may have come to the job first."""
        select.select([self.signals.fd], [], [], _SIGNALLING_SECONDS)
        if signal.SIGTERM in self.signals.take():
            return True
        with contextlib.suppress(RepriseError):
            return self.scheduler.is_ending()
        return False

    def _signalled(self, number: int) -> None:
        self._evicted |= number == signal.SIGTERM
        if number in (signal.SIGTERM, self.notify):
            self.watch.look_now()
            if not (self._stopping and self._stopping.is_alive()):
                self._stopping = threading.Thread(target=self._stop, daemon=True)
                self._stopping.start()
        elif self._announces_deadline(number):
            self.watch.look_now()
        else:
            self._pass_on(number)
        if number == signal.SIGTSTP:
            os.kill(os.getpid(), signal.SIGSTOP)
        elif number == signal.SIGCONT:  # A suspension moves the deadline.
            self.watch.look_now()

    def _announces_deadline(self, number: int) -> bool:
        """A site's warning would kill a job that was not written for it."""
        if number not in self.scheduler.warnings or not self.watch.has_deadline:
            return False
        init = signal_targets.find_init(self.streams.status)
        return not (init and signal_targets.main_process_handles(init, number))

    def _stop(self) -> None:
        with contextlib.suppress(RepriseError):  # In doubt, a checkpoint does no harm.
            if self.scheduler.cancelled():
                self._pass_on(signal.SIGTERM)
                return
        if self.strategy.stop() or self.over.is_set():
            return
        if init := signal_targets.find_init(self.streams.status):
            own_signals.terminate(init, self.scheduler, self.over)

    def _pass_on(self, number: int) -> None:
        self._interrupted |= number in INTERRUPTIONS
        if not self.over.is_set():
            with contextlib.suppress(BrokenPipeError):
                os.write(self.streams.control, order_for_init(number))

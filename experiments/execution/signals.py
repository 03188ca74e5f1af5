"""Defers SIGINT and SIGTERM until the workers have saved their checkpoints."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_MAX_DEFERRED_SIGNAL_COUNT = 2


@contextmanager
def defer_signals(request_stop: Callable[[], None] | None) -> Iterator[list[int]]:
    """Yield the list of signals received in the context, and re-raise the first on exit.

    Each signal calls `request_stop`. A third signal raises KeyboardInterrupt immediately.
    """
    received_signals: list[int] = []

    def handle_signal(signal_number: int, _frame: FrameType | None) -> None:
        received_signals.append(signal_number)
        if len(received_signals) > _MAX_DEFERRED_SIGNAL_COUNT:
            raise KeyboardInterrupt
        if request_stop is not None:
            request_stop()

    can_set_handlers = threading.current_thread() is threading.main_thread()
    signal_numbers = (signal.SIGINT, signal.SIGTERM) if can_set_handlers else ()
    original_handlers = {signal_number: signal.signal(signal_number, handle_signal) for signal_number in signal_numbers}
    try:
        yield received_signals
    finally:
        for signal_number, handler in original_handlers.items():
            signal.signal(signal_number, handler)
    if received_signals:
        signal.raise_signal(received_signals[0])

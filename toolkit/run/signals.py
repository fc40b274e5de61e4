"""Ctrl-C and SIGTERM, deferred until training has been saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from toolkit.run.processes import is_equal_in_all_processes

_DEFAULT_HANDLERS = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}


@contextmanager
def defer_signals() -> Iterator[Callable[[], bool]]:
    """Defer Ctrl-C and SIGTERM until the end of a `with` block.

    The block then raises `KeyboardInterrupt`, or `SystemExit` for SIGTERM. A second Ctrl-C is not
    deferred, nor is a signal that the program already handles or ignores.

    Returns:
        A context manager that yields a function, which returns whether any process has received a
        signal. All processes must call that function together.
    """
    received: list[int] = []

    def record_signal(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    def is_interrupted() -> bool:
        is_local_signal = bool(received)  # read once: a signal may arrive during the all-gather
        if not is_equal_in_all_processes(int(is_local_signal)):
            received.append(signal.SIGTERM)
            return True
        return is_local_signal

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            for number, default_handler in _DEFAULT_HANDLERS.items():
                if signal.getsignal(number) == default_handler:
                    stack.callback(signal.signal, number, signal.signal(number, record_signal))
        yield is_interrupted
    if received:
        raise KeyboardInterrupt if received[0] == signal.SIGINT else SystemExit(128 + received[0])

"""This program runs a clickmill command that gets a stop signal at an awkward moment.

Run it as `python FILE MOMENT ARGUMENT...`. MOMENT names a function below, which runs in place of
the command's job and is followed by `work`. With `in_dask`, the real job runs instead.
"""

import atexit
import signal
import subprocess
import sys
import time
from contextlib import suppress

import clickmill
from clickmill.cli.main import main
from clickmill.jobs.command import Command
from clickmill.runtime import stopping

WORK_SECONDS, SHORT_SECONDS = 20, 1


def stop():
    signal.raise_signal(signal.SIGTERM)


def in_a_finalizer():
    """Raises the signal in `__del__`, where Python ignores exceptions."""
    type("Garbage", (), {"__del__": lambda _: stop()})()


def caught():
    """Swallows the exception that the signal raises."""
    with suppress(BaseException):
        stop()


def caught_and_kept():
    """Swallows the signal's exception, and keeps a reference so that it is never freed."""
    stopping.STUCK_SECONDS = SHORT_SECONDS
    try:
        stop()
    except BaseException as error:
        sys.last_value = error


def turned_into_another_error():
    """Replaces the signal's exception with an unrelated one."""
    try:
        stop()
    except BaseException:
        raise ImportError from None


def within_a_constructor():
    """Interrupts a constructor, so that the finalizer of the half-built object fails."""

    class HalfMade:
        def __init__(self):
            self.close = stop()

        def __del__(self):
            self.close()

    HalfMade()


def with_another_at_once():
    """Delivers SIGINT and SIGTERM together."""
    numbers = signal.SIGINT, signal.SIGTERM
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    for number in numbers:
        signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)


def before_cleaning_up_that_hangs():
    stopping.STUCK_SECONDS = SHORT_SECONDS
    try:
        stop()
    finally:
        work()


def before_cleaning_up_that_fails():
    try:
        stop()
    finally:
        raise clickmill.WorkspaceError("Not saved.")


def while_a_child_runs():
    """Raises the signal while a child process runs, and prints "waited" if the child has ended."""
    with subprocess.Popen(["sleep", str(WORK_SECONDS)]) as child:
        atexit.register(lambda: child.kill() if child.poll() is None else print("waited"))
        stop()


def again_while_cleaning_up():
    try:
        stop()
    finally:
        stop()
        time.sleep(SHORT_SECONDS)
        print("cleaned up")


def before_long_cleaning_up():
    """Follows the signal with an uninterruptible cleanup that outlasts `STUCK_SECONDS`."""
    stopping.STUCK_SECONDS = SHORT_SECONDS
    try:
        stop()
    finally:
        with stopping.uninterrupted():
            time.sleep(2 * SHORT_SECONDS)
            print("cleaned up")
        work()


def as_the_normal_end():
    """Treats the signal as the normal way to end, as a server does."""
    with stopping.suppress_stop():
        stop()
    time.sleep(SHORT_SECONDS)
    sys.exit()


def after_the_work():
    """Raises the signal while the interpreter exits."""
    atexit.register(stop)
    sys.exit()


def work():
    """Stands in for a long job, and prints a line if nothing stopped it."""
    time.sleep(WORK_SECONDS)
    print("worked on")


def stop_in_a_finalizer_of_dask():
    """Makes the next Dask future that is freed raise the signal in its finalizer."""
    from distributed import Future

    finalize = Future.__del__

    def stop_once(future):
        Future.__del__ = finalize
        stop()

    Future.__del__ = stop_once


if __name__ == "__main__":
    moment, stopping.STUCK_SECONDS = sys.argv.pop(1), 10 * WORK_SECONDS
    if moment == "in_dask":
        stop_in_a_finalizer_of_dask()
    else:
        Command.load_execute = lambda _: lambda invocation: globals()[moment]() or work()
    main()

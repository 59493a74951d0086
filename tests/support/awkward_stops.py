"""Commands that get a stop signal at the worst moment: `python FILE MOMENT ARGUMENT...`."""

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
    type("Garbage", (), {"__del__": lambda _: stop()})()


def caught():
    with suppress(BaseException):
        stop()


def caught_and_kept():
    stopping.STUCK_SECONDS = SHORT_SECONDS
    try:
        stop()
    except BaseException as error:
        sys.last_value = error


def turned_into_another_error():
    try:
        stop()
    except BaseException:
        raise ImportError from None


def within_a_constructor():
    class HalfMade:
        def __init__(self):
            self.close = stop()

        def __del__(self):
            self.close()

    HalfMade()


def with_another_at_once():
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
    stopping.STUCK_SECONDS = SHORT_SECONDS
    try:
        stop()
    finally:
        with stopping.uninterrupted():
            time.sleep(2 * SHORT_SECONDS)
            print("cleaned up")
        work()


def as_the_normal_end():
    with stopping.suppress_stop():
        stop()
    time.sleep(SHORT_SECONDS)
    sys.exit()


def after_the_work():
    atexit.register(stop)
    sys.exit()


def work():
    time.sleep(WORK_SECONDS)
    print("worked on")


def stop_in_a_finalizer_of_dask():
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

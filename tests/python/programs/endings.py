"""A rank that passes one barrier, and then ends in the way that its argument names."""

import array
import multiprocessing
import os
import signal
import sys
import threading
import time

import aggswitch

kept = []


def join():
    # The parent may be ignoring it, as a shell's background job does.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    group = aggswitch.Group(timeout=60)
    kept.append(group)
    group.barrier()
    return group


def signal_soon(number):
    threading.Timer(0.5, os.kill, [os.getpid(), number]).start()


def returns():
    group = join()
    group.start(group.allreduce, array.array("d", [1]))


def forks_and_returns():
    group = join()
    group.start(group.allreduce, array.array("d", [1]))
    if os.fork() == 0:
        try:
            group.barrier()
        except ValueError:
            group.close()
            sys.exit(0)
        os._exit(1)
    assert os.wait()[1] == 0


def is_a_multiprocessing_child():
    child = multiprocessing.get_context("fork").Process(target=returns)
    child.start()
    child.join()
    sys.exit(child.exitcode)


def raises():
    group = join()
    group.start(group.barrier)
    raise RuntimeError("a bug")


def is_interrupted():
    group = join()
    signal_soon(signal.SIGINT)
    group.barrier()


def closes_in_a_handler():
    group = join()
    signal.signal(signal.SIGTERM, lambda *_: group.close())
    signal_soon(signal.SIGTERM)
    try:
        group.barrier()
    except aggswitch.Error:
        sys.exit(3)


def forks_and_is_killed():
    join()
    if os.fork() == 0:
        time.sleep(60)
    os.kill(os.getpid(), signal.SIGKILL)


globals()[sys.argv[1]]()

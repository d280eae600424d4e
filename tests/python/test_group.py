"""Joining, started work, failures and the life of a process."""

import pickle
import signal
import sys
import sysconfig
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
from support import COMMAND, EXAMPLES, PROGRAMS, in_lab, on_ranks, output_of, started

import aggswitch


def test_started_work_keeps_the_order_of_the_program(switch):
    def work(group):
        futures = [group.start(group.allreduce, np.full(9000 * n, n)) for n in range(1, 6)]
        assert not futures[-1].cancel()
        nested = group.start(lambda: group.start(group.allgather, np.int32(group.rank)).result())
        assert group.allreduce(np.ones(1)) == 3
        assert all(future.done() for future in [*futures, nested])
        assert [future.result()[-1] for future in futures] == [3, 6, 9, 12, 15]
        assert nested.result().tolist() == [0, 1, 2]

    on_ranks(switch, 3, work)


def test_memory_stays_in_place_while_work_runs_and_no_longer(switch):
    may_finish = threading.Event()

    def work(group):
        data = bytearray([1]) * 100_000
        if group.rank:
            may_finish.wait(60)
            group.allreduce(data)
            group.allreduce(np.ones(100_000))
            return
        first = group.start(group.allreduce, data)
        array = np.ones(100_000)
        alive = weakref.ref(array)
        group.start(group.allreduce, array)
        with pytest.raises(ValueError, match="cannot resize"):
            array.resize(1)
        del array
        with pytest.raises(BufferError):
            while not first.done():
                data.append(0)
                data.pop()
                time.sleep(0.2)
        assert alive() is not None
        may_finish.set()
        group.close()
        assert data == bytes([2]) * 100_000 and alive() is None
        data.clear()

    on_ranks(switch, 2, work)


def test_started_work_that_raises_ends_the_job(switch):
    def work(group):
        if group.rank == 0:
            assert isinstance(group.start(group.allreduce, "text").exception(), TypeError)
        with pytest.raises(aggswitch.Error, match="started work raised TypeError"):
            group.barrier()

    on_ranks(switch, 2, work)


def test_ranks_that_disagree_see_both_sides(switch):
    def work(group):
        with pytest.raises(aggswitch.Error, match=r"3 x f64.*4 x f64") as caught:
            group.allreduce(np.ones(3 + group.rank))
        return caught.type

    assert aggswitch.MismatchError in on_ranks(switch, 2, work)


def test_a_late_rank_is_named_by_an_error_that_pickles(switch):
    is_over = threading.Event()

    def work(group):
        if group.rank == 0:
            with pytest.raises(aggswitch.Timeout, match="rank 1") as caught:
                group.barrier()
            is_over.set()
            copy = pickle.loads(pickle.dumps(caught.value))
            assert (copy.waiting_for, str(copy)) == ([1], str(caught.value))
        is_over.wait(60)

    on_ranks(switch, 2, work, timeout=2)


def test_an_abort_tells_the_others_why(switch):
    is_over = threading.Event()

    def work(group):
        if group.rank == 1:
            group.abort("the disk is full")
            assert is_over.wait(60)
            return
        with pytest.raises(aggswitch.PeerError, match="the disk is full") as caught:
            group.barrier()
        is_over.set()
        assert caught.value.rank == 1

    on_ranks(switch, 2, work)


def test_tokens_and_the_end_of_a_switch():
    with aggswitch.Switch(token="right") as switch:
        with pytest.raises(aggswitch.RefusedError, match="token"):
            aggswitch.Group(switch.address, rank=0, workers=1, token="wrong")
        group = aggswitch.Group(switch.address, rank=0, workers=1, token="right")
        assert switch.has_jobs()
    with pytest.raises(aggswitch.Error):
        group.barrier()
    group.close()
    for call in (group.barrier, lambda: group.start(group.barrier)):
        with pytest.raises(ValueError, match="closed"):
            call()
    with pytest.raises(ValueError, match="needs a token"):
        aggswitch.Switch("192.0.2.1:0")
    with pytest.raises(ValueError, match="RANK is not set"):
        aggswitch.Group(switch.address)


@pytest.mark.parametrize(
    ("ending", "status", "text"),
    [
        ("returns", 0, "left the job after 2 collectives"),
        ("forks_and_returns", 0, "left the job after 2 collectives"),
        ("is_a_multiprocessing_child", 0, "left the job after 2 collectives"),
        ("raises", 1, "raised an exception"),
        ("is_interrupted", -signal.SIGINT, "interrupted"),
        ("closes_in_a_handler", 3, "closed in a collective"),
        ("forks_and_is_killed", -signal.SIGKILL, "died"),
    ],
)
def test_the_others_learn_how_a_process_ended(switch, ending, status, text):
    variables = {"AGGSWITCH": switch.address, "AGGSWITCH_JOB": ending, "WORLD_SIZE": 2}
    with (
        started(sys.executable, PROGRAMS / "endings.py", ending, RANK=1, **variables) as process,
        aggswitch.Group(switch.address, job=ending, rank=0, workers=2, timeout=60) as group,
    ):
        group.barrier()
        if "left" in text:
            assert group.allreduce(np.ones(1)) == 2
        assert process.wait(60) == status
        group.set_timeout(5)
        with pytest.raises(aggswitch.PeerError, match=text) as caught:
            # The switch may hold the rank's last request, which lets one call through.
            group.barrier()
            group.barrier()
        assert caught.value.rank == 1


def test_ctrl_c_stops_a_join():
    with aggswitch.Switch() as switch:
        program = (
            f"import aggswitch; aggswitch.Group({switch.address!r}, job='a', rank=0, workers=2)"
        )
        with started(sys.executable, "-c", program) as process:
            while not switch.has_jobs() and process.poll() is None:
                time.sleep(0.01)
            process.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in process.communicate(timeout=60)[1]


def test_importing_the_package_imports_neither_torch_nor_numpy():
    program = "import aggswitch, sys; print({'torch', 'numpy'} & set(sys.modules))"
    assert output_of(sys.executable, "-c", program) == "set()\n"


def test_the_command_is_installed():
    script = Path(sysconfig.get_path("scripts")) / "aggswitch"
    assert output_of(script, "--version") == f"aggswitch {aggswitch.__version__}\n"
    with started(*COMMAND, "no-such-command") as process:
        assert process.wait(60) == 2


@pytest.mark.parametrize(
    ("example", "transport", "text"),
    [
        ("allreduce.py", "roce", "add up to 3 and average 1"),
        ("all_to_all.py", "udp", "of the transpose"),
    ],
)
def test_examples(example, transport, text):
    command = ["--workers=3", "--", sys.executable, EXAMPLES / example]
    assert in_lab(*command, AGGSWITCH_TRANSPORT=transport).count(text) == 3


@pytest.mark.parametrize(
    "refuse",
    [
        lambda group: group.allreduce("text"),
        lambda group: group.allreduce(np.ones(1), "mean"),
        lambda group: group.allreduce(np.ones(1), "xor"),
        lambda group: group.allreduce(np.ones(1), out=bytes(8)),
        lambda group: group.reduce_scatter(np.ones(3)),
        lambda group: group.broadcast(np.ones(1), root=-1),
        lambda group: group.barrier(1),
    ],
)
def test_a_refused_call_counts(switch, refuse):
    def work(group):
        # Whichever layer refuses a call, it counts once.
        with pytest.raises((ValueError, TypeError)):
            refuse(group) if group.rank else group.allreduce(np.ones(1), "and")
        assert group.allreduce(np.ones(1)) == 2
        if group.rank == 0:
            with pytest.raises((ValueError, TypeError)):
                refuse(group)
        with pytest.raises(aggswitch.MismatchError, match="rank 0 called .* wrong argument"):
            group.allreduce(np.ones(1))

    on_ranks(switch, 2, work)


def test_started_collectives_on_the_same_memory_and_from_callbacks_keep_their_order(switch):
    def work(group):
        values, copies, late = np.ones(300_000), np.zeros((2, 300_000)), np.ones(1)
        for _ in range(3):
            group.start(group.allreduce, values)
        group.start(group.allgather, values, out=copies)
        group.start(group.allreduce, values[::2])
        first = group.start(group.allreduce, copies[1])
        first.add_done_callback(lambda _: group.allreduce(late))
        last = group.start(group.allreduce, np.full(1, 100.0))
        assert (last.result(), late) == (200, 2)
        assert set(copies[0]) == set(values[1::2]) == {8}
        assert set(copies[1]) == set(values[::2]) == {16}

    on_ranks(switch, 2, work)

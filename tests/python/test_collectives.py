"""Every collective, type and operation against NumPy."""

import numpy as np
import pytest
from reference import (
    ARITHMETIC,
    BITWISE,
    FLOATS,
    INTEGERS,
    assert_same_bits,
    dtype_of,
    random,
    reduced,
)
from support import on_ranks

import aggswitch

# The bytes of data in a packet on loopback, and the packets in the default window.
PACKET = 8972 - 36
WINDOW = 28


@pytest.fixture(autouse=True, params=["memory", "packets"])
def path(request, monkeypatch):
    monkeypatch.setenv("AGGSWITCH_SHARED_MEMORY", str(int(request.param == "memory")))


def lengths(itemsize):
    packet = PACKET // itemsize
    return [0, 1, *(edge + step for edge in (packet, WINDOW * packet) for step in (-1, 0, 1))]


def prepare(name, workers):
    """Each rank's input, long enough for any case."""
    if name == "bfloat16":
        pytest.importorskip("ml_dtypes")
    counts = lengths(dtype_of(name).itemsize)
    rng = np.random.default_rng([workers, *name.encode()])
    return random(rng, name, (workers, counts[-1] + workers)), counts


def blocks(counts, workers):
    """Lengths of a rank's block that put all blocks together around the same edges."""
    return sorted({*counts[:5], *(count // workers + up for count in counts for up in (0, 1))})


@pytest.mark.parametrize("workers", [1, 3, 8])
@pytest.mark.parametrize("name", INTEGERS + FLOATS)
def test_reductions(switch, name, workers):
    inputs, counts = prepare(name, workers)
    ops = ARITHMETIC + (BITWISE if name in INTEGERS else [])
    results = {op: reduced(inputs, op) for op in ops}

    def work(group):
        rank, own = group.rank, inputs[group.rank]
        for op, result in results.items():
            for count in counts:
                case, root = (op, count), count % workers
                assert_same_bits(group.allreduce(own[:count].copy(), op), result[:count], case)
                got = group.reduce(own[:count].copy(), op, root=root)
                assert_same_bits(got, (result if rank == root else own)[:count], case)
            for block in blocks(counts, workers):
                got = group.reduce_scatter(own[: block * workers], op)
                assert_same_bits(got, result[rank * block :][:block], (op, block))

    on_ranks(switch, workers, work)


@pytest.mark.parametrize("workers", [1, 3, 8])
@pytest.mark.parametrize("name", INTEGERS + FLOATS)
def test_data_movement(switch, name, workers):
    inputs, counts = prepare(name, workers)

    def work(group):
        rank, own = group.rank, inputs[group.rank]
        for count in counts:
            got = group.broadcast(own[:count].copy(), root=count % workers)
            assert_same_bits(got, inputs[count % workers, :count], count)
        for block in blocks(counts, workers):
            assert_same_bits(group.allgather(own[:block]), inputs[:, :block], block)
            wanted = inputs[:, rank * block :][:, :block].reshape(-1)
            assert_same_bits(group.all_to_all(own[: block * workers]), wanted, block)

    on_ranks(switch, workers, work)


def test_no_rank_passes_a_barrier_before_all_have_come(switch):
    arrivals = []

    def work(group):
        for turn in range(1, 20):
            arrivals.append(group.rank)
            group.barrier()
            assert len(arrivals) >= turn * group.workers

    on_ranks(switch, 8, work)


@pytest.mark.parametrize(("wire", "name"), [("f16", "float16"), ("bf16", "bfloat16")])
def test_float32_travels_rounded_when_asked(switch, wire, name):
    if name == "bfloat16":
        pytest.importorskip("ml_dtypes")
    inputs = random(np.random.default_rng(1), "float32", (3, 30_000))
    wanted = reduced(inputs.astype(dtype_of(name)), "sum").astype(np.float32)
    for got in on_ranks(switch, 3, lambda g: g.allreduce(inputs[g.rank].copy(), wire=wire)):
        assert_same_bits(got, wanted)


def test_a_job_stripes_over_switches(switch):
    inputs = random(np.random.default_rng(2), "float32", (3, 300_001))

    with aggswitch.Switch() as second:

        def work(group):
            assert second.has_jobs()
            return group.allreduce(inputs[group.rank].copy())

        for got in on_ranks(f"{switch.address},{second.address}=3", 3, work):
            assert_same_bits(got, reduced(inputs, "sum"))

"""Memory as programs really hold it."""

import array

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import on_ranks

GRID = np.arange(24, dtype=np.int32).reshape(4, 6)


def misaligned(values):
    memory = np.zeros(values.nbytes + 1, np.uint8)[1:].view(values.dtype).reshape(values.shape)
    memory[...] = values
    return memory


def read_only(values):
    values = values.copy()
    values.flags.writeable = False
    return values


LAYOUTS = {
    "plain": np.copy,
    "fortran": np.asfortranarray,
    "strided": lambda values: np.repeat(values, 2, axis=1)[:, ::2],
    "reversed": lambda values: values[::-1].copy()[::-1],
    "big-endian": lambda values: values.astype(">i4"),
    "misaligned": misaligned,
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout_meets_a_plain_one(switch, layout):
    def work(group):
        lay = layout if group.rank else np.copy
        data = lay(GRID * (group.rank + 1))
        assert_array_equal(group.allgather(data), [GRID, 2 * GRID])
        assert_array_equal(group.allreduce(data, out=lay(0 * GRID)), 3 * GRID)
        assert group.allreduce(data) is data
        assert_array_equal(data, 3 * GRID)

    on_ranks(switch, 2, work)


def test_read_only_arrays_give_and_never_take(switch):
    def work(group):
        frozen = read_only(GRID)
        for call in [
            lambda: group.allreduce(frozen),
            lambda: group.allreduce(frozen.T),
            lambda: group.allreduce(GRID, out=frozen),
            lambda: group.allreduce(b"abc"),
            lambda: group.allreduce(np.float32(1)),
        ]:
            with pytest.raises(ValueError, match="read-only"):
                call()
        assert_array_equal(group.allreduce(frozen, out=0 * GRID), 2 * GRID)
        assert_array_equal(group.broadcast(0 * GRID if group.rank else frozen), GRID)
        total = group.reduce(frozen if group.rank else GRID.copy())
        assert_array_equal(total, GRID if group.rank else 2 * GRID)
        assert_array_equal(frozen, GRID)

    on_ranks(switch, 2, work)


def test_an_output_may_overlap_its_input(switch):
    block = 200_000
    inputs = np.random.default_rng(3).integers(1000, size=(3, 3 * block), dtype=np.int32)

    def work(group):
        own = slice(group.rank * block, (group.rank + 1) * block)
        for place in [own, slice(5, block + 5)]:
            data = inputs[group.rank].copy()
            group.allgather(data[place], out=data)
            places = [
                slice(r * block, (r + 1) * block) if place is own else place for r in range(3)
            ]
            assert_array_equal(data, np.concatenate([inputs[r, places[r]] for r in range(3)]))
            data = inputs[group.rank].copy()
            assert_array_equal(group.reduce_scatter(data, out=data[place]), inputs.sum(0)[own])
        data = inputs[group.rank].copy()
        assert_array_equal(group.all_to_all(data, out=data), inputs[:, own].reshape(-1))
        data = inputs[group.rank].copy()
        assert_array_equal(group.allreduce(data[:-1], out=data[1:]), inputs.sum(0)[:-1])

    on_ranks(switch, 3, work)


def test_bools_are_logical(switch):
    truths = {"sum": np.any, "max": np.any, "or": np.any, "prod": np.all, "min": np.all}
    truths |= {"and": np.all, "xor": np.logical_xor.reduce}
    table = np.array([[column >> rank & 1 for column in range(8)] for rank in range(3)], bool)

    def work(group):
        for op, truth in truths.items():
            # As bytes: a count of 2 would compare equal to True, and one of 256 wrap to False.
            got = group.allreduce(table[group.rank].copy(), op).view(np.uint8)
            assert_array_equal(got, truth(table, axis=0))

    on_ranks(switch, 3, work)


def test_other_types_and_buffers(switch):
    records = np.array([(1, 2.5), (3, 4.5)], [("a", ">u2"), ("b", "f8")])
    days = np.array(["2020-02-29", "1969-07-20"], "datetime64[D]")

    def work(group):
        assert group.allreduce(np.array(1.5)) == 3
        assert group.allreduce(np.array([1 + 2j]), "avg") == 1 + 2j
        assert group.allreduce(array.array("d", [1, 2])).tolist() == [2, 4]
        assert group.allreduce(bytearray([1, 200])) == bytearray([2, 144])
        assert group.allreduce(np.zeros((0, 3))).shape == (0, 3)
        assert group.allgather(np.int64(group.rank)).tolist() == [0, 1]
        assert group.allgather(b"ab").tobytes() == b"abab"
        for values in (records, days, np.array([1, 2], np.uint16), np.array(["a", "bc"])):
            assert_array_equal(group.allgather(values), np.stack([values, values]))

    on_ranks(switch, 2, work)


def test_a_wrong_argument_is_named_and_costs_nothing(switch):
    def work(group):
        floats = np.ones(3, np.float32)
        for error, text, call in [
            (TypeError, "not list", lambda: group.allreduce([1, 2])),
            (TypeError, "not tuple", lambda: group.allreduce((1, 2, 3))),
            (TypeError, "Python objects", lambda: group.broadcast(np.array([None]))),
            (TypeError, "not defined for uint16", lambda: group.allreduce(np.ones(1, np.uint16))),
            (TypeError, "not defined for bool", lambda: group.allreduce(np.ones(1, bool), "avg")),
            (TypeError, "complex128", lambda: group.allreduce(np.ones(1, complex), "prod")),
            (TypeError, "output float64", lambda: group.allreduce(floats, out=np.ones(3))),
            (ValueError, "not one of sum", lambda: group.allreduce(floats, "mean")),
            (TypeError, "None", lambda: group.allreduce(floats, None)),
            (ValueError, "xor is not defined", lambda: group.allreduce(floats, "xor")),
            (ValueError, "only reductions of f32", lambda: group.allreduce(GRID + 1, wire="f16")),
            (ValueError, "root 2", lambda: group.broadcast(floats, root=2)),
            (ValueError, "root cannot be -1", lambda: group.broadcast(floats, root=-1)),
            (ValueError, "6 elements, not 3", lambda: group.allgather(floats, out=floats)),
            (ValueError, "evenly", lambda: group.all_to_all(floats)),
            (ValueError, "evenly", lambda: group.reduce_scatter(floats, out=floats[:1])),
            (ValueError, "positive", lambda: group.set_timeout(float("nan"))),
        ]:
            with pytest.raises(error, match=text):
                call()
        assert group.allreduce(floats).tolist() == [2, 2, 2]

    on_ranks(switch, 2, work)

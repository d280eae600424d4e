"""What each reduction must give, in NumPy."""

import functools

import numpy as np

INTEGERS = ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
ARITHMETIC = ["sum", "avg", "prod", "min", "max"]
BITWISE = ["and", "or", "xor"]

UFUNCS = {
    "sum": np.add,
    "avg": np.add,
    "prod": np.multiply,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def dtype_of(name):
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


def random(rng, name, shape):
    """Integers from the whole range. Floats of mixed size, an eighth of them awkward."""
    dtype = dtype_of(name)
    if name in INTEGERS:
        limits = np.iinfo(dtype)
        return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    values = np.ldexp(rng.standard_normal(shape), rng.integers(-6, 6, shape)).astype(dtype)
    subnormals = np.array([1, 3], f"u{dtype.itemsize}").view(dtype)
    special = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0]).astype(dtype)
    special = np.concatenate([special, subnormals, -subnormals])
    # In some columns every rank is awkward, so that -0 meets -0 and subnormals meet each other.
    is_special = (rng.random(shape) < 1 / 16) | (rng.random(shape[-1]) < 1 / 16)
    return np.where(is_special, special[rng.integers(len(special), size=shape)], values)


def reduced(inputs, op):
    """The rows of `inputs`, folded in order."""
    dtype, count = inputs.dtype, len(inputs)
    if dtype.name in INTEGERS:
        if op == "avg":
            total = inputs.astype(object if dtype.itemsize == 8 else np.int64).sum(axis=0)
            return (np.sign(total) * (abs(total) // count)).astype(dtype)
        fold = UFUNCS.get(op) or {"min": np.minimum, "max": np.maximum}[op]
        return functools.reduce(fold, inputs)
    with np.errstate(all="ignore"):
        wide = inputs.astype(np.float32) if dtype.itemsize == 2 else inputs
        result = functools.reduce(UFUNCS.get(op) or functools.partial(_extreme, op), wide)
        if op == "avg":
            result = result / wide.dtype.type(count)
        return np.where(np.isnan(result), wide.dtype.type(np.nan), result).astype(dtype)


def _extreme(op, a, b):
    """NumPy leaves the order of -0 and +0 open. Here -0 is the lesser."""
    if op == "min":
        return np.where(a == b, np.where(np.signbit(a), a, b), np.minimum(a, b))
    return np.where(a == b, np.where(np.signbit(a), b, a), np.maximum(a, b))


def assert_same_bits(got, wanted, what=""):
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), what
    if got.tobytes() != wanted.tobytes():
        bits = f"u{got.itemsize}"
        np.testing.assert_array_equal(got.view(bits), wanted.view(bits), err_msg=str(what))

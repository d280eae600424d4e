"""Arrays, tensors and buffers as the contiguous bytes that a collective takes.

An array's own memory is used where it can be. Otherwise its elements go through a copy, in row-major
order and this machine's byte order. NumPy and PyTorch are imported only for their own objects.
"""

import struct
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

Memory: TypeAlias = memoryview | tuple[int, int, object]
# The bytes, the name of their type, and for a copy, what writes it back.
Exposed: TypeAlias = tuple[Memory, str, Callable[[], object] | None]

# NumPy's and PyTorch's names for the types that a switch knows.
WIRE_TYPES = {
    "int8": "i8",
    "uint8": "u8",
    "int16": "i16",
    "int32": "i32",
    "uint32": "u32",
    "int64": "i64",
    "uint64": "u64",
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "f32",
    "float64": "f64",
}

# The buffer protocol's native formats, by the same names.
_FORMATS = {
    code: f"{kind}{8 * struct.calcsize(code)}"
    for kind, codes in [("int", "bhilq"), ("uint", "BHILQ"), ("float", "efd")]
    for code in codes
} | {"?": "bool"}

_TORCH_NAMES: dict[object, str] = {}


class NeedsCopy(Exception):
    """An array's own memory cannot be used."""


def is_tensor(data: object) -> bool:
    """Whether `data` is PyTorch's."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(data, torch.Tensor)


def expose(data: Any, writable: bool, may_copy: bool) -> Exposed:
    """The bytes of `data`. If they need not be `writable`, they may be read-only."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(data, torch.Tensor):
        return _expose_tensor(torch, data, may_copy)
    try:
        view = memoryview(data)
    except ValueError:  # NumPy has types that the protocol cannot name, such as bfloat16.
        return _expose_array(data, writable, may_copy)
    except TypeError:
        kind = type(data).__name__
        raise TypeError(f"expected an array, a tensor or a buffer, not {kind}") from None
    name = _FORMATS.get(view.format)
    if name and view.c_contiguous and view.ndim and not (writable and view.readonly):
        return view, name, None
    return _expose_array(data if hasattr(data, "dtype") else view, writable, may_copy)


def _expose_array(data: Any, writable: bool, may_copy: bool) -> Exposed:
    import numpy as np

    array = np.asarray(data)
    if array.dtype.hasobject:
        raise TypeError("an array of Python objects cannot be sent")
    if writable and (isinstance(data, np.generic) or not array.flags.writeable):
        raise ValueError("the array that would take the result is read-only")
    if not (may_copy or (array.flags.c_contiguous and array.dtype.isnative)):
        raise NeedsCopy
    plain = array.astype(array.dtype.newbyteorder("="), order="C", copy=False)
    view = plain.reshape(-1).view(np.uint8).data
    name = plain.dtype.name if plain.dtype.names is None else str(plain.dtype)
    return view, name, None if plain is array else lambda: np.copyto(array, plain)


def _expose_tensor(torch: Any, tensor: Any, may_copy: bool) -> Exposed:
    dtype = tensor.dtype
    name = _TORCH_NAMES.get(dtype)
    if name is None:
        name = _TORCH_NAMES[dtype] = str(dtype).removeprefix("torch.")
    if tensor.layout is not torch.strided:
        raise TypeError(f"expected a dense tensor, not {tensor.layout}")
    if (
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and tensor.is_cpu
        and tensor.is_contiguous()
        and not (tensor.is_neg() or (dtype.is_complex and tensor.is_conj()))
    ):
        # The storage is held too, since the tensor can be given another.
        storage, start, size = tensor.untyped_storage(), tensor.data_ptr(), tensor.nbytes
        if size and start + size > storage.data_ptr() + storage.nbytes():
            raise ValueError("the tensor's storage has been freed or shrunk")
        return (start, size, storage), name, None
    if not may_copy:
        raise NeedsCopy
    return _stage_tensor(torch, tensor, name)


def _stage_tensor(torch: Any, tensor: Any, name: str) -> Exposed:
    plain = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)

    def copy(target: Any, source: Any) -> None:
        # As in PyTorch's own collectives, autograd sees nothing. Both copies block until done.
        with torch.inference_mode():
            target.data.copy_(source)

    copy(plain, tensor)
    return (plain.data_ptr(), plain.nbytes, plain), name, lambda: copy(tensor, plain)


def empty(like: Any, reshape: Callable[[tuple[int, ...]], tuple[int, ...]]) -> Any:
    """A new tensor or array with the type of `like`, and a shape made from its shape."""
    if is_tensor(like):
        return like.new_empty(reshape(tuple(like.shape)))
    import numpy as np

    array = np.asarray(like if hasattr(like, "dtype") else memoryview(like))
    return np.empty(reshape(array.shape), array.dtype)


def fix_size(data: Any) -> None:
    """Has PyTorch refuse to resize a tensor's storage, as a buffer's owner does by itself."""
    if is_tensor(data) and data.is_cpu:
        torch = sys.modules["torch"]
        torch.empty(0, dtype=torch.uint8, device="cpu").set_(data.untyped_storage()).numpy()

//! Python's memory as the slices that a collective reads and writes.

use std::ops::Range;
use std::ptr::{NonNull, with_exposed_provenance_mut};

use aggswitch::collective::Collective;
use aggswitch::worker::Buffers;
use pyo3::buffer::PyUntypedBuffer;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::errors::invalid;

/// Contiguous bytes that stay in place while this lives.
pub struct Memory {
    addresses: Range<usize>,
    is_writable: bool,
    _export: Option<PyUntypedBuffer>,
}

impl Memory {
    /// The bytes of a buffer, or of `(address, length, owner)`. Tensors come as the latter, since
    /// PyTorch exports a buffer only by fixing the storage's size for good, which breaks FSDP.
    pub fn new(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        if let Ok(tuple) = object.cast::<PyTuple>() {
            let (start, len, _owner): (usize, usize, Bound<'_, PyAny>) = tuple.extract()?;
            let end = start.checked_add(len).filter(|_| start != 0 || len == 0);
            return Ok(Self {
                addresses: start..end.ok_or_else(|| invalid("the tensor has no memory"))?,
                is_writable: true,
                _export: None,
            });
        }
        let export = PyUntypedBuffer::get(object)?;
        if !export.is_c_contiguous() {
            return Err(invalid("the buffer is not contiguous"));
        }
        let start = export.buf_ptr().expose_provenance();
        Ok(Self {
            addresses: start..start + export.len_bytes(),
            is_writable: !export.readonly(),
            _export: Some(export),
        })
    }

    /// How many bytes there are.
    pub fn len(&self) -> usize {
        self.addresses.len()
    }

    fn pointer(&self) -> *mut [u8] {
        let start = match self.len() {
            0 => NonNull::dangling().as_ptr(),
            _ => with_exposed_provenance_mut(self.addresses.start),
        };
        std::ptr::slice_from_raw_parts_mut(start, self.len())
    }
}

/// Lends `input` and `output` to `run`. Where they overlap and the collective cannot run in place,
/// the smaller of the two goes through a copy.
///
/// As with any call that releases the GIL, the program must not touch them meanwhile. The bytes are
/// never taken for lengths or pointers, so one that does gets wrong values and nothing worse.
pub fn lend(
    collective: Collective,
    input: &Memory,
    output: &Memory,
    run: impl FnOnce(Buffers<'_>) -> Result<(), aggswitch::Error>,
) -> Result<(), aggswitch::Error> {
    if !output.is_writable {
        return Err(aggswitch::Error::Invalid("the output is read-only".into()));
    }
    // SAFETY: the export or the caller's reference to the owner keeps the bytes in place. Below,
    // this slice never lives beside one from `write` that overlaps it.
    let read = || unsafe { &*input.pointer() };
    // SAFETY: as above. The bytes are writable, and each branch makes one such slice.
    let write = || unsafe { &mut *output.pointer() };

    let (from, to) = (&input.addresses, &output.addresses);
    if from.end <= to.start || to.end <= from.start {
        run(Buffers::Apart(read(), write()))
    } else if from == to && collective.blocks(2) == (1, 1) {
        run(Buffers::InPlace(write()))
    } else if output.len() < input.len() {
        let mut result = vec![0; output.len()];
        run(Buffers::Apart(read(), &mut result))?;
        write().copy_from_slice(&result);
        Ok(())
    } else {
        let copy = read().to_vec();
        run(Buffers::Apart(&copy, write()))
    }
}

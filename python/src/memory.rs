//! Python's memory as the slices that a collective reads and writes.

use std::ops::Range;
use std::ptr::{NonNull, with_exposed_provenance_mut};

use aggswitch::Error;
use aggswitch::collective::Collective;
use aggswitch::group::Memory as _;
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
    _owner: Option<Py<PyAny>>,
}

impl Memory {
    /// The bytes of a buffer, or of `(address, length, owner)`. Tensors come as the latter, since
    /// PyTorch exports a buffer only by fixing the storage's size for good, which breaks FSDP.
    pub fn new(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        if let Ok(tuple) = object.cast::<PyTuple>() {
            let (start, len, owner): (usize, usize, Py<PyAny>) = tuple.extract()?;
            let end = start.checked_add(len).filter(|_| start != 0 || len == 0);
            return Ok(Self {
                addresses: start..end.ok_or_else(|| invalid("the tensor has no memory"))?,
                is_writable: true,
                _export: None,
                _owner: Some(owner),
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
            _owner: None,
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

/// A collective's input, and an output that is writable.
///
/// As with any call that releases the GIL, the program must not touch them meanwhile. The bytes are
/// never taken for lengths or pointers, so one that does gets wrong values and nothing worse.
pub struct Operands {
    input: Memory,
    /// `None` if the result replaces the input.
    output: Option<Memory>,
    /// Whether they are the same bytes, and the collective can run so.
    is_in_place: bool,
}

impl Operands {
    pub fn new(collective: Collective, input: Memory, output: Option<Memory>) -> PyResult<Self> {
        let written = output.as_ref().unwrap_or(&input);
        if !written.is_writable {
            return Err(invalid("the output is read-only"));
        }
        let is_in_place = input.addresses == written.addresses && collective.blocks(2) == (1, 1);
        Ok(Self {
            input,
            output,
            is_in_place,
        })
    }

    fn output(&self) -> &Memory {
        self.output.as_ref().unwrap_or(&self.input)
    }

    /// Whether a collective can use them with no copy.
    pub fn is_direct(&self) -> bool {
        let (from, to) = (&self.input.addresses, &self.output().addresses);
        self.is_in_place || from.end <= to.start || to.end <= from.start
    }

    fn read(&self) -> &[u8] {
        // SAFETY: the export or the owner keeps the bytes in place, and `write` needs `&mut self`.
        unsafe { &*self.input.pointer() }
    }

    fn write(&mut self) -> &mut [u8] {
        // SAFETY: as above, and the bytes are writable.
        unsafe { &mut *self.output().pointer() }
    }

    /// Lends them to `run`. If they are not direct, the smaller of the two goes through a copy.
    pub fn lend(
        &mut self,
        run: impl FnOnce(Buffers<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        if self.is_direct() {
            run(self.buffers())
        } else if self.output().len() < self.input.len() {
            let mut result = vec![0; self.output().len()];
            run(Buffers::Apart(self.read(), &mut result))?;
            self.write().copy_from_slice(&result);
            Ok(())
        } else {
            let copy = self.read().to_vec();
            run(Buffers::Apart(&copy, self.write()))
        }
    }
}

impl aggswitch::group::Memory for Operands {
    fn buffers(&mut self) -> Buffers<'_> {
        assert!(self.is_direct());
        match self.is_in_place {
            true => Buffers::InPlace(self.write()),
            // SAFETY: as in `read` and `write`, and the two do not overlap.
            false => unsafe {
                Buffers::Apart(&*self.input.pointer(), &mut *self.output().pointer())
            },
        }
    }
}

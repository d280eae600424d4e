//! Vector kernels for each type and operation.
//!
//! The kernels work on byte slices of any alignment, allocate nothing, and choose their
//! instruction set once a call. Every instruction set gives the same bits.

mod cpu;
mod fold;
mod lanes;
mod spread;
#[cfg(test)]
mod tests;
mod types;

use arrayvec::ArrayVec;
use half::{bf16, f16};
use multiversion::multiversion;

pub use spread::{mean_of_spread, spread, wide_size};
pub use types::{DataType, Element, Op};

#[cfg(target_endian = "big")]
compile_error!("tensors travel as they lie in memory, so aggswitch needs a little-endian CPU");

/// The most inputs that [`reduce`] takes.
pub const MAX_INPUTS: usize = 1024;

/// Folds little-endian `inputs` into `out`, element by element and strictly in order.
///
/// - Integers wrap, but their average is the exact mean, rounded toward zero.
/// - `f16` and `bf16` are folded in `f32`, and rounded once. An average is the sum divided by the
///   count, before that rounding.
/// - Minimum and maximum carry NaN through, and order -0 below +0.
/// - Every NaN result is the positive quiet NaN with no payload.
///
/// # Panics
///
/// Unless `op` [supports](Op::supports) `dtype`, `out` holds whole elements, and there are 1 to
/// [`MAX_INPUTS`] inputs, each as long as `out`.
pub fn reduce<'a>(
    dtype: DataType,
    op: Op,
    inputs: impl ExactSizeIterator<Item = &'a [u8]> + Clone,
    out: &mut [u8],
) {
    reduce_over(dtype, op, inputs.len() as f64, inputs, out);
}

/// As [`reduce`], but an average of floats is their sum over `divisor`.
#[inline]
pub fn reduce_over<'a>(
    dtype: DataType,
    op: Op,
    divisor: f64,
    inputs: impl ExactSizeIterator<Item = &'a [u8]>,
    out: &mut [u8],
) {
    assert!((1..=MAX_INPUTS).contains(&inputs.len()));
    assert!(out.len().is_multiple_of(dtype.size()));
    let mut held = ArrayVec::<&[u8], MAX_INPUTS>::new();
    for input in inputs {
        assert_eq!(input.len(), out.len());
        held.push(input);
    }
    fold::dispatch(dtype, op, divisor, &held, out);
}

/// Adds big-endian `i32`s to `sum`, wrapping, as the stock dialect does.
///
/// # Panics
///
/// If the lengths differ.
#[multiversion(targets("x86_64+avx2"))]
pub fn add_be_i32(sum: &mut [u8], addend: &[u8]) {
    assert_eq!(sum.len(), addend.len());
    let (sums, addends) = (sum.as_chunks_mut::<4>().0, addend.as_chunks::<4>().0);
    for (sum, addend) in sums.iter_mut().zip(addends) {
        *sum = i32::from_be_bytes(*sum)
            .wrapping_add(i32::from_be_bytes(*addend))
            .to_be_bytes();
    }
}

/// Rounds `f32s` to the type `wire`, to nearest even.
///
/// # Panics
///
/// Unless `wire` is `F16` or `Bf16` and the slices hold the same number of elements.
pub fn narrow(wire: DataType, f32s: &[u8], out: &mut [u8]) {
    assert_eq!(f32s.len(), 2 * out.len());
    match wire {
        DataType::F16 => lanes::narrow::<f16>(f32s, out),
        DataType::Bf16 => lanes::narrow::<bf16>(f32s, out),
        other => panic!("f32 cannot travel as {other}"),
    }
}

/// Turns `halves`, of the type `wire`, into the `f32`s of the same value.
///
/// # Panics
///
/// Unless `wire` is `F16` or `Bf16` and the slices hold the same number of elements.
pub fn widen(wire: DataType, halves: &[u8], out: &mut [u8]) {
    assert_eq!(2 * halves.len(), out.len());
    match wire {
        DataType::F16 => lanes::widen::<f16>(halves, out),
        DataType::Bf16 => lanes::widen::<bf16>(halves, out),
        other => panic!("f32 cannot travel as {other}"),
    }
}

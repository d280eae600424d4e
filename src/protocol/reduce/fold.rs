//! The reduction loop, and the arithmetic of each type and operation.

use bytemuck::Pod;
use half::{bf16, f16};
use multiversion::multiversion;

use super::cpu::{Cpu, this_cpu};
use super::lanes::{Widen, load, store};
use super::{DataType, Op};

/// Runs the loop that was compiled for `dtype` and `op`.
pub fn dispatch(dtype: DataType, op: Op, divisor: f64, inputs: &[&[u8]], out: &mut [u8]) {
    // A block's accumulators fill at most half of AVX2's sixteen registers.
    macro_rules! integer {
        ($t:ty, $block:literal, mean in $wide:ty) => {{
            let count = inputs.len() as $wide;
            match op {
                Op::Sum => fold::<$t, $t, $block>(inputs, out, <$t>::wrapping_add, |x| x),
                Op::Avg => fold::<$t, $wide, 16>(inputs, out, <$wide>::wrapping_add, |x| x / count),
                Op::Prod => fold::<$t, $t, $block>(inputs, out, <$t>::wrapping_mul, |x| x),
                Op::Min => fold::<$t, $t, $block>(inputs, out, <$t>::min, |x| x),
                Op::Max => fold::<$t, $t, $block>(inputs, out, <$t>::max, |x| x),
                Op::And => fold::<$t, $t, $block>(inputs, out, |a, b| a & b, |x| x),
                Op::Or => fold::<$t, $t, $block>(inputs, out, |a, b| a | b, |x| x),
                Op::Xor => fold::<$t, $t, $block>(inputs, out, |a, b| a ^ b, |x| x),
            }
        }};
    }
    macro_rules! float {
        ($t:ty, $block:literal, in $wide:ty) => {{
            let count = divisor as $wide;
            // CPUs differ in the sign and payload of the NaNs that they make.
            let quiet_bit = 1 << (<$wide>::MANTISSA_DIGITS - 2);
            let nan = <$wide>::from_bits(<$wide>::INFINITY.to_bits() | quiet_bit);
            let plain = move |x: $wide| if x.is_nan() { nan } else { x };
            // The two choices differ only for a NaN or for zeros of either sign, and then their
            // bits together are a NaN, or -0.
            let min = |a: $wide, b: $wide| {
                let (x, y) = (if a < b { a } else { b }, if b < a { b } else { a });
                <$wide>::from_bits(x.to_bits() | y.to_bits())
            };
            match op {
                Op::Sum => fold::<$t, $wide, $block>(inputs, out, |a, b| a + b, plain),
                Op::Avg => {
                    fold::<$t, $wide, $block>(inputs, out, |a, b| a + b, |x| plain(x / count))
                }
                Op::Prod => fold::<$t, $wide, $block>(inputs, out, |a, b| a * b, plain),
                Op::Min => fold::<$t, $wide, $block>(inputs, out, min, plain),
                Op::Max => fold::<$t, $wide, $block>(inputs, out, |a, b| -min(-a, -b), plain),
                Op::And | Op::Or | Op::Xor => panic!("{op} is not defined for {dtype}"),
            }
        }};
    }
    match dtype {
        DataType::I8 => integer!(i8, 128, mean in i32),
        DataType::U8 => integer!(u8, 128, mean in i32),
        DataType::I16 => integer!(i16, 64, mean in i32),
        DataType::I32 => integer!(i32, 64, mean in i64),
        DataType::U32 => integer!(u32, 64, mean in i64),
        DataType::I64 => integer!(i64, 32, mean in i128),
        DataType::U64 => integer!(u64, 32, mean in i128),
        DataType::F16 => float!(f16, 64, in f32),
        DataType::Bf16 => float!(bf16, 64, in f32),
        DataType::F32 => float!(f32, 64, in f32),
        DataType::F64 => float!(f64, 32, in f64),
    }
}

/// Folds elements of type `T` with `combine`, `N` at a time, and stores `finish` of each result.
#[multiversion(targets("x86_64+avx2+f16c"))]
fn fold<T: Widen<Wide>, Wide: Pod, const N: usize>(
    inputs: &[&[u8]],
    out: &mut [u8],
    combine: impl Fn(Wide, Wide) -> Wide,
    finish: impl Fn(Wide) -> Wide,
) {
    let cpu = &this_cpu!();
    let block = N * size_of::<T>();
    match out.len().checked_sub(block) {
        // The last block overlaps the one before it, in place of a slow tail.
        Some(last) => {
            for at in (0..out.len()).step_by(block) {
                fold_block::<T, Wide, N>(cpu, inputs, out, at.min(last), &combine, &finish);
            }
        }
        None => {
            for at in (0..out.len()).step_by(size_of::<T>()) {
                fold_block::<T, Wide, 1>(cpu, inputs, out, at, &combine, &finish);
            }
        }
    }
}

/// Folds the `N` elements at byte `at` of every input, with the accumulators in registers.
#[inline(always)]
fn fold_block<T: Widen<Wide>, Wide: Pod, const N: usize>(
    cpu: &impl Cpu,
    inputs: &[&[u8]],
    out: &mut [u8],
    at: usize,
    combine: &impl Fn(Wide, Wide) -> Wide,
    finish: &impl Fn(Wide) -> Wide,
) {
    let block = at..at + N * size_of::<T>();
    let mut results = load::<T, Wide, N>(cpu, &inputs[0][block.clone()]);
    for input in &inputs[1..] {
        let operands = load::<T, Wide, N>(cpu, &input[block.clone()]);
        for lane in 0..N {
            results[lane] = combine(results[lane], operands[lane]);
        }
    }
    for result in &mut results {
        *result = finish(*result);
    }
    store::<T, Wide, N>(cpu, &results, &mut out[block]);
}

//! Integers spread over i64s, whose sums cannot wrap, so that a mean can be taken in stages.

use super::DataType;

/// The bytes that one spread integer takes: an i64, or for a 64-bit type one for each half.
#[inline]
pub fn wide_size(dtype: DataType) -> usize {
    if dtype.size() == 8 { 16 } else { 8 }
}

macro_rules! for_integer {
    ($dtype:expr, $t:ident => $body:expr) => {
        match $dtype {
            DataType::I8 => for_integer!(@ i8, $t, $body),
            DataType::U8 => for_integer!(@ u8, $t, $body),
            DataType::I16 => for_integer!(@ i16, $t, $body),
            DataType::I32 => for_integer!(@ i32, $t, $body),
            DataType::U32 => for_integer!(@ u32, $t, $body),
            DataType::I64 => for_integer!(@ i64, $t, $body),
            DataType::U64 => for_integer!(@ u64, $t, $body),
            other => panic!("{other} is no integer"),
        }
    };
    (@ $type:ty, $t:ident, $body:expr) => {{
        type $t = $type;
        $body
    }};
}

/// Spreads `plain`, of an integer type, over `wide`.
pub fn spread(dtype: DataType, plain: &[u8], wide: &mut [u8]) {
    for_integer!(dtype, T => {
        let values = plain.as_chunks().0.iter().map(|&bytes| i128::from(T::from_le_bytes(bytes)));
        for (value, wide) in values.zip(wide.chunks_exact_mut(wide_size(dtype))) {
            let halves = match size_of::<T>() {
                8 => [value as u32 as i64, (value >> 32) as i64],
                _ => [value as i64, 0],
            };
            for (half, bytes) in halves.into_iter().zip(wide.as_chunks_mut().0) {
                *bytes = half.to_le_bytes();
            }
        }
    })
}

/// Fills `plain` with the means, rounded toward zero, of which `sums` holds the sums of `count`.
pub fn mean_of_spread(dtype: DataType, sums: &[u8], count: usize, plain: &mut [u8]) {
    for_integer!(dtype, T => {
        for (bytes, sum) in plain.as_chunks_mut().0.iter_mut().zip(sums.chunks_exact(wide_size(dtype))) {
            let half = |index: usize| i64::from_le_bytes(sum.as_chunks().0[index]);
            let mean = match size_of::<T>() {
                8 => ((i128::from(half(0)) + (i128::from(half(1)) << 32)) / count as i128) as T,
                _ => (half(0) / count as i64) as T,
            };
            *bytes = mean.to_le_bytes();
        }
    })
}

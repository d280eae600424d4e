//! The kernels against naive versions, one element at a time.

use bytemuck::{bytes_of, pod_read_unaligned as read};

use super::*;

fn naive_integer(dtype: DataType, op: Op, elements: &[&[u8]]) -> Vec<u8> {
    let signed = dtype.to_string().starts_with('i');
    let values = elements.iter().map(|bytes| {
        let negative = signed && bytes[bytes.len() - 1] >= 0x80;
        let mut wide = [if negative { 0xff } else { 0 }; 16];
        wide[..bytes.len()].copy_from_slice(bytes);
        i128::from_le_bytes(wide)
    });
    let folded = values.reduce(|a, b| match op {
        Op::Sum | Op::Avg => a + b,
        Op::Prod => a.wrapping_mul(b),
        Op::Min => a.min(b),
        Op::Max => a.max(b),
        Op::And => a & b,
        Op::Or => a | b,
        Op::Xor => a ^ b,
    });
    let divisor = if op == Op::Avg { elements.len() } else { 1 };
    (folded.unwrap() / divisor as i128).to_le_bytes()[..dtype.size()].to_vec()
}

macro_rules! naive_float {
    ($wide:ty, $nan:literal, $op:expr, $values:expr) => {{
        let divisor = if $op == Op::Avg { $values.len() } else { 1 };
        let folded = $values.reduce(|a: $wide, b: $wide| match $op {
            _ if a.is_nan() || b.is_nan() => <$wide>::NAN,
            Op::Sum | Op::Avg => a + b,
            Op::Prod => a * b,
            Op::Min => std::cmp::min_by(a, b, <$wide>::total_cmp),
            Op::Max => std::cmp::max_by(a, b, <$wide>::total_cmp),
            _ => unreachable!(),
        });
        Some(folded.unwrap() / divisor as $wide)
            .filter(|x| !x.is_nan())
            .unwrap_or(<$wide>::from_bits($nan))
    }};
}

fn naive(dtype: DataType, op: Op, elements: &[&[u8]]) -> Vec<u8> {
    let in_f32 = |widen: fn(&[u8]) -> f32| {
        naive_float!(f32, 0x7fc0_0000, op, elements.iter().map(|e| widen(e)))
    };
    match dtype {
        DataType::F16 => {
            let result = in_f32(|e| read::<f16>(e).to_f32_const());
            bytes_of(&f16::from_f32_const(result)).to_vec()
        }
        DataType::Bf16 => bytes_of(&bf16::from_f32(in_f32(|e| read::<bf16>(e).to_f32()))).to_vec(),
        DataType::F32 => bytes_of(&in_f32(read)).to_vec(),
        DataType::F64 => {
            let values = || elements.iter().map(|e| read(e));
            bytes_of(&naive_float!(f64, 0x7ff8_0000_0000_0000, op, values())).to_vec()
        }
        _ => naive_integer(dtype, op, elements),
    }
}

/// Random bits, with floats mostly of like size so that rounding matters, or else special.
fn element(dtype: DataType, rng: &mut fastrand::Rng) -> Vec<u8> {
    let special = [0.0, -0.0, 0.0, -0.0, f64::INFINITY, -f64::INFINITY];
    let value = match rng.u8(..32) {
        0..4 => rng.choice(special).unwrap(),
        4 => rng.choice([-f64::NAN, 3e-7, -1e-40, 1e-310]).unwrap(),
        _ => rng.f64() * 4.0 - 2.0,
    };
    match (dtype, rng.u8(..16) == 0) {
        (DataType::F16, false) => bytes_of(&f16::from_f64(value)).to_vec(),
        (DataType::Bf16, false) => bytes_of(&bf16::from_f64(value)).to_vec(),
        (DataType::F32, false) => bytes_of(&(value as f32)).to_vec(),
        (DataType::F64, false) => bytes_of(&value).to_vec(),
        _ => bytes_of(&rng.u64(..))[..dtype.size()].to_vec(),
    }
}

#[test]
fn every_type_and_operation_matches_a_naive_fold() {
    let mut rng = fastrand::Rng::with_seed(1);
    let shapes = [(1, 130), (2, 700), (3, 0), (3, 15), (8, 256), (1024, 17)];
    for (dtype, (count, len)) in DataType::ALL.iter().flat_map(|&t| shapes.map(|s| (t, s))) {
        let size = dtype.size();
        // One leading byte puts every element off its alignment.
        let input = |_| {
            let elements = (0..len).flat_map(|_| element(dtype, &mut rng));
            [0].into_iter().chain(elements).collect()
        };
        let inputs: Vec<Vec<u8>> = (0..count).map(input).collect();
        for op in Op::ALL.into_iter().filter(|op| op.supports(dtype)) {
            let mut out = vec![0xaa; 1 + len * size];
            reduce(dtype, op, inputs.iter().map(|i| &i[1..]), &mut out[1..]);
            for at in (1..out.len()).step_by(size) {
                let column: Vec<_> = inputs.iter().map(|i| &i[at..at + size]).collect();
                let expected = naive(dtype, op, &column);
                assert_eq!(out[at..at + size], expected, "{dtype} {op} {column:x?}");
            }
        }
    }
}

#[test]
fn big_endian_sums_wrap() {
    let mut rng = fastrand::Rng::with_seed(2);
    let pairs: Vec<_> = (0..259).map(|_| (rng.i32(..), rng.i32(..))).collect();
    let bytes = |pick: fn(i32, i32) -> i32| -> Vec<u8> {
        let values = pairs.iter().map(|&(a, b)| pick(a, b));
        values.flat_map(i32::to_be_bytes).collect()
    };
    let mut sum = bytes(|a, _| a);
    add_be_i32(&mut sum, &bytes(|_, b| b));
    assert_eq!(sum, bytes(i32::wrapping_add));
}

#[test]
fn narrowing_rounds_to_nearest_even() {
    // Every upper half, with lower halves on and around both types' ties.
    let lows = [0, 0x0fff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001];
    let values = (0..=0xffff).flat_map(|high| lows.map(|low| f32::from_bits(high << 16 | low)));
    let values: Vec<f32> = values.skip(3).collect();
    let mut out = vec![0_u16; values.len()];
    let (f16s, bf16s): (Vec<u16>, Vec<u16>) = values
        .iter()
        .map(|&x| {
            (
                f16::from_f32_const(x).to_bits(),
                bf16::from_f32(x).to_bits(),
            )
        })
        .unzip();
    for (wire, expected) in [(DataType::F16, f16s), (DataType::Bf16, bf16s)] {
        let f32s = bytemuck::cast_slice(&values);
        narrow(wire, f32s, bytemuck::cast_slice_mut(&mut out));
        assert!(out == expected, "{wire}");
    }
}

#[test]
fn widening_is_exact() {
    let halves: Vec<u16> = (1..=0xffff).collect();
    let mut out = vec![0_f32; halves.len()];
    for wire in [DataType::F16, DataType::Bf16] {
        let bytes = bytemuck::cast_slice(&halves);
        widen(wire, bytes, bytemuck::cast_slice_mut(&mut out));
        for (&half, got) in halves.iter().zip(&out) {
            let expected = match wire {
                DataType::F16 => f16::from_bits(half).to_f32_const(),
                _ => bf16::from_bits(half).to_f32(),
            };
            assert!(got.to_bits() == expected.to_bits() || got.is_nan() && expected.is_nan());
        }
    }
}

#[test]
fn names_and_codes_round_trip() {
    for dtype in DataType::ALL {
        assert_eq!(DataType::from_code(dtype as u8), Some(dtype));
        assert_eq!(dtype.to_string().parse(), Ok(dtype));
    }
    assert_eq!((DataType::F32 as u8, Op::Xor as u8), (9, 7));
    assert_eq!(Op::from_code(8), None);
    assert_eq!(
        "mean".parse::<Op>().unwrap_err().to_string(),
        "\"mean\" is not one of sum, avg, prod, min, max, and, or, xor"
    );
}

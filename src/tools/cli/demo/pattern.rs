//! The demo's tensors, and their sum worked out apart from the switch.

use crate::protocol::collective::{Call, Collective};
use crate::protocol::reduce::DataType;

/// The elements after which a tensor repeats: a prime, so that no packet size lines up with it.
const PERIOD: usize = 8191;

pub(super) struct Pattern {
    dtype: DataType,
    workers: usize,
}

impl Pattern {
    pub fn new(size: usize, workers: usize) -> Self {
        let dtype = if size.is_multiple_of(4) {
            DataType::F32
        } else {
            DataType::U8
        };
        Self { dtype, workers }
    }

    pub fn dtype(&self) -> DataType {
        self.dtype
    }

    pub fn call(&self, size: usize) -> Call {
        Call::new(
            Collective::Allreduce,
            self.dtype,
            (size / self.dtype.size()) as u64,
        )
    }

    /// One period of the sum of `ranks`. The values are small integers, so floats add exactly.
    fn period(&self, ranks: std::ops::Range<usize>, round: usize) -> Vec<u8> {
        let mut sums = vec![0; PERIOD];
        for rank in ranks {
            let mut rng = fastrand::Rng::with_seed((round << 16 | rank) as u64);
            sums.iter_mut()
                .for_each(|sum| *sum += rng.i32(-1000..=1000));
        }
        match self.dtype {
            DataType::F32 => sums
                .iter()
                .flat_map(|&sum| (sum as f32).to_le_bytes())
                .collect(),
            _ => sums.iter().map(|&sum| sum as u8).collect(),
        }
    }

    /// Writes what `rank` gives in `round`.
    pub fn fill(&self, rank: usize, round: usize, tensor: &mut [u8]) {
        let period = self.period(rank..rank + 1, round);
        for part in tensor.chunks_mut(period.len()) {
            part.copy_from_slice(&period[..part.len()]);
        }
    }

    /// Whether `tensor` is the sum of `round`.
    pub fn is_sum(&self, round: usize, tensor: &[u8]) -> bool {
        let period = self.period(0..self.workers, round);
        tensor
            .chunks(period.len())
            .all(|part| period.starts_with(part))
    }
}

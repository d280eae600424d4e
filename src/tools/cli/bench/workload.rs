//! One rank's buffers in a benchmark, and what they must hold after each call.
//!
//! Every block repeats one random period, from a start that depends on the rank, the block and the
//! iteration. So filling and checking are copies and comparisons, yet a result that is misplaced,
//! stale or folded out of order is wrong.

use anyhow::Context;
use bytemuck::bytes_of;
use half::{bf16, f16};

use crate::protocol::collective::{Call, Collective};
use crate::protocol::host::reduced;
use crate::protocol::reduce::{DataType, Op};
use crate::protocol::wire::Rank;
use crate::protocol::worker::Buffers;

/// In elements. It is prime, so that no packet or window is a multiple of it.
const PERIOD: usize = 4099;

pub struct Workload {
    call: Call,
    rank: usize,
    iteration: usize,
    /// Two periods, so that one can start anywhere.
    values: Vec<u8>,
    /// Likewise, of what the collective makes of the values.
    results: Vec<u8>,
    /// `None` for a collective that works in place.
    input: Option<Vec<u8>>,
    output: Vec<u8>,
}

impl Workload {
    pub fn new(call: Call, rank: usize, hosts: &[Vec<Rank>]) -> anyhow::Result<Self> {
        let workers = hosts.iter().map(Vec::len).sum();
        let blocks = |count: usize| {
            let len = (call.count as usize * call.dtype.size()).saturating_mul(count);
            let mut bytes = Vec::new();
            (bytes.try_reserve_exact(len)).with_context(|| format!("no memory for {len} bytes"))?;
            bytes.resize(len, 0);
            anyhow::Ok(bytes)
        };
        let (blocks_in, blocks_out) = call.collective.blocks(workers);
        let in_place = call.collective.blocks(2) == (1, 1);
        let values = random_period(&call).repeat(2);
        let results = match call.collective.reduces() {
            true => {
                let inputs = Vec::from_iter((0..workers).map(|rank| period(&values, 0, rank, 0)));
                reduced(&call, hosts, &inputs).repeat(2)
            }
            false => values.clone(),
        };
        Ok(Self {
            call,
            rank,
            iteration: 0,
            values,
            results,
            input: (!in_place).then(|| blocks(blocks_in)).transpose()?,
            output: blocks(blocks_out)?,
        })
    }

    fn block_len(&self) -> usize {
        (self.call.count as usize * self.call.dtype.size()).max(1)
    }

    /// Starts the next iteration: fills the input, and gives the memory for the call.
    pub fn prepare(&mut self) -> Buffers<'_> {
        self.iteration += 1;
        let block_len = self.block_len();
        let is_root = self.rank == usize::from(self.call.root);
        if self.call.collective != Collective::Broadcast || is_root {
            let input = self.input.as_mut().unwrap_or(&mut self.output);
            for (index, block) in input.chunks_mut(block_len).enumerate() {
                let period = period(&self.values, self.iteration, self.rank, index);
                for run in block.chunks_mut(period.len()) {
                    run.copy_from_slice(&period[..run.len()]);
                }
            }
        }
        match &self.input {
            Some(input) => Buffers::Apart(input, &mut self.output),
            None => Buffers::InPlace(&mut self.output),
        }
    }

    /// How many elements of this iteration's output differ, in any bit, from what they should be.
    pub fn wrong(&self) -> u64 {
        let (root, size) = (usize::from(self.call.root), self.call.dtype.size());
        let mut wrong = 0;
        for (index, block) in self.output.chunks(self.block_len()).enumerate() {
            let (source, giver, given) = match self.call.collective {
                Collective::Reduce if self.rank != root => (&self.values, self.rank, 0),
                Collective::Broadcast => (&self.results, root, 0),
                Collective::ReduceScatter | Collective::AllToAll => {
                    (&self.results, index, self.rank)
                }
                _ => (&self.results, index, 0),
            };
            let period = period(source, self.iteration, giver, given);
            for run in block
                .chunks(period.len())
                .filter(|run| !period.starts_with(run))
            {
                let pairs = run.chunks(size).zip(period.chunks(size));
                wrong += pairs.filter(|(got, expected)| got != expected).count() as u64;
            }
        }
        wrong
    }
}

/// The period that `rank` repeats in its input's `block`, out of two.
fn period(two: &[u8], iteration: usize, rank: usize, block: usize) -> &[u8] {
    let (len, start) = (
        two.len() / 2,
        (iteration + 31 * rank + 1009 * block) % PERIOD,
    );
    &two[start * (len / PERIOD)..][..len]
}

/// The same on every rank. Floats lie near ±1, and factors are odd, so that products last.
fn random_period(call: &Call) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(1);
    let element = |_| {
        let float = (0.8 + 0.42 * rng.f64()) * if rng.bool() { 1.0 } else { -1.0 };
        let integer = rng.u64(..) | u64::from(call.op == Op::Prod);
        match call.dtype {
            DataType::F16 => bytes_of(&f16::from_f32(float as f32)).to_vec(),
            DataType::Bf16 => bytes_of(&bf16::from_f32(float as f32)).to_vec(),
            DataType::F32 => bytes_of(&(float as f32)).to_vec(),
            DataType::F64 => bytes_of(&float).to_vec(),
            other => bytes_of(&integer)[..other.size()].to_vec(),
        }
    };
    (0..PERIOD).flat_map(element).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_right_sum_of_this_iteration_passes() {
        let call = Call::new(Collective::Allreduce, DataType::I32, 5000);
        let mut ranks = [0, 1].map(|rank| Workload::new(call, rank, &[vec![0, 1]]).unwrap());
        for rank in &mut ranks {
            rank.prepare();
        }
        assert_eq!(ranks[0].wrong(), 5000);
        let values = |rank: usize| ranks[rank].output.as_chunks().0.iter();
        let add = |(a, b): (&_, &_)| i32::from_le_bytes(*a).wrapping_add(i32::from_le_bytes(*b));
        let sums = values(0).zip(values(1)).map(add);
        let sum: Vec<u8> = sums.flat_map(i32::to_le_bytes).collect();

        let [rank, _] = &mut ranks;
        rank.output.clone_from(&sum);
        assert_eq!(rank.wrong(), 0);
        rank.output[19_999] ^= 1;
        assert_eq!(rank.wrong(), 1);
        rank.prepare();
        rank.output = sum;
        assert_eq!(rank.wrong(), 5000);
    }
}

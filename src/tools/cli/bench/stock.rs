//! `bench allreduce --stock`. A stock job has no barrier and may have upstream's benchmark for a rank,
//! so a case is a fixed number of sums and nothing else, and each rank has only its own times.

use std::time::Instant;

use anyhow::ensure;

use super::timing::Timing;
use crate::client::Config;
use crate::client::stock::StockGroup;
use crate::io::units::parse_size;
use crate::protocol::collective::{Call, Collective, WireFormat};
use crate::protocol::reduce::{DataType, Op};
use crate::protocol::worker::stock::{Layout, Tensor};

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Stock jobs (every rank must give the same)")]
pub struct Args {
    /// Speak SwitchML's own dialect: sums of i32 or f32, exactly --min-iterations a case
    #[arg(long)]
    pub stock: bool,
    /// Upstream's num_worker_threads: the parts that a tensor is split into
    #[arg(long, value_name = "N", requires = "stock", default_value_t = Layout::ROCE.threads)]
    threads: usize,
    /// Upstream's max_outstanding_packets
    #[arg(long, value_name = "N", requires = "stock", default_value_t = Layout::ROCE.outstanding_packets)]
    outstanding_packets: usize,
    /// The bytes of values in a packet: 4 x packet_numel
    #[arg(long, value_name = "SIZE", requires = "stock", default_value_t = Layout::ROCE.packet_size, value_parser = parse_size)]
    packet_size: usize,
    /// The bytes in a RoCE message: 4 x msg_numel
    #[arg(long, value_name = "SIZE", requires = "stock", default_value_t = Layout::ROCE.block_size(), value_parser = parse_size)]
    message_size: usize,
    /// Sum 0, -1, 2, -3, … on every rank, as upstream's allreduce_benchmark does
    #[arg(long, requires = "stock")]
    upstream_values: bool,
}

/// One rank of a stock benchmark.
pub struct Bench {
    group: StockGroup,
    values: Values,
}

#[derive(Clone, Copy)]
struct Values {
    rank: usize,
    workers: usize,
    like_upstream: bool,
    /// The values in a message.
    block: usize,
}

impl Bench {
    /// Checks that the dialect has `calls`, and joins.
    pub fn join(args: &Args, config: &Config, calls: &[Call]) -> anyhow::Result<Self> {
        let is_stock = |call: &Call| {
            (call.collective, call.op, call.wire)
                == (Collective::Allreduce, Op::Sum, WireFormat::Exact)
                && [DataType::I32, DataType::F32].contains(&call.dtype)
        };
        ensure!(
            calls.iter().all(is_stock),
            "a stock job has only allreduce, with --op sum and --type i32 or f32"
        );
        let layout = Layout {
            threads: args.threads,
            outstanding_packets: args.outstanding_packets,
            packet_size: args.packet_size,
            message_size: Some(args.message_size),
        };
        Ok(Self {
            group: StockGroup::join(config, layout)?,
            values: Values {
                rank: config.rank,
                workers: config.workers,
                like_upstream: args.upstream_values,
                block: args.message_size.max(args.packet_size) / 4,
            },
        })
    }

    /// Times and checks `iterations` sums.
    pub fn measure(&mut self, call: Call, iterations: usize) -> anyhow::Result<Timing> {
        let values = self.values;
        if call.dtype == DataType::I32 {
            return self.repeat(
                call,
                iterations,
                |value| value,
                |got, _, sum| got == sum as i32,
            );
        }
        self.repeat(
            call,
            iterations,
            |value| value as f32,
            |got, index, sum| {
                // Each rank's value is rounded to a step, which is set by the largest in its message.
                let (workers, largest) =
                    (values.workers as f64, values.bound(index + values.block));
                let rounding = workers
                    * largest
                    * (workers / f64::from(1 << 30) + 2.0 * f64::from(f32::EPSILON));
                (f64::from(got) - sum as f64).abs() <= rounding
            },
        )
    }

    fn repeat<T: Copy>(
        &mut self,
        call: Call,
        iterations: usize,
        convert: impl Fn(i32) -> T,
        is_right: impl Fn(T, usize, i64) -> bool,
    ) -> anyhow::Result<Timing>
    where
        for<'a> &'a mut [T]: Into<Tensor<'a>>,
    {
        let (values, count) = (self.values, call.count as usize);
        let mut timing = Timing {
            seconds: Vec::new(),
            wrong: 0,
        };
        let mut tensor = Vec::new();
        tensor.try_reserve_exact(count)?;
        for iteration in 0..iterations {
            tensor.clear();
            tensor
                .extend((0..count).map(|index| convert(values.of(values.rank, iteration, index))));
            let start = Instant::now();
            self.group.allreduce(&mut tensor[..])?;
            timing.seconds.push(start.elapsed().as_secs_f64());
            for (index, &got) in tensor.iter().enumerate() {
                let sum = (0..values.workers)
                    .map(|rank| i64::from(values.of(rank, iteration, index)))
                    .sum();
                timing.wrong += u64::from(!is_right(got, index, sum));
            }
        }
        timing.seconds.sort_by(f64::total_cmp);
        Ok(timing)
    }
}

impl Values {
    /// A prime, so that no message or window is a multiple of it.
    const PERIOD: usize = 4099;

    fn of(self, rank: usize, iteration: usize, index: usize) -> i32 {
        let magnitude = match self.like_upstream {
            true => index,
            false => (index + 31 * rank + 1009 * iteration) % Self::PERIOD,
        } as i32;
        if index.is_multiple_of(2) {
            magnitude
        } else {
            magnitude.wrapping_neg()
        }
    }

    /// No value before `index` has a larger magnitude.
    fn bound(self, index: usize) -> f64 {
        (if self.like_upstream {
            index
        } else {
            Self::PERIOD
        }) as f64
    }
}

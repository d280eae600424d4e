//! `aggswitch bench COLLECTIVE`: one rank of a checked benchmark, with the columns of nccl-tests.

use std::io::Write;
use std::time::Duration;

use anyhow::ensure;
use clap::builder::RangedU64ValueParser;
use serde::Serialize;

use super::stock;
use super::timing::{Effort, MAX_ITERATIONS, Timing, measure};
use crate::client::{Config, Group, Transport};
use crate::io::units::{parse_duration, parse_size};
use crate::protocol::codes::UnknownName;
use crate::protocol::collective::{Call, Collective, WireFormat};
use crate::protocol::reduce::{DataType, Op};
use crate::protocol::wire::Rank;

#[derive(clap::Args)]
pub struct Args {
    /// allreduce, reduce, broadcast, allgather, reduce-scatter, all-to-all or barrier
    #[arg(required = true)]
    collective: Option<Collective>,
    /// The switch; or several, with commas [default: $AGGSWITCH, or 127.0.0.1]
    #[arg(long, value_name = "HOST:PORT")]
    switch: Option<String>,
    /// The job's name [default: $AGGSWITCH_JOB, or one that the launcher's variables give]
    #[arg(long, value_name = "NAME")]
    job: Option<String>,
    /// This rank, from 0 [default: the launcher's]
    #[arg(long, value_name = "R")]
    rank: Option<usize>,
    /// How many ranks there are [default: the launcher's]
    #[arg(long, value_name = "N")]
    workers: Option<usize>,
    /// How this rank's messages travel [default: $AGGSWITCH_TRANSPORT, or udp]
    #[arg(long)]
    transport: Option<Transport>,
    /// The sizes of a rank's larger buffer, rounded down to whole elements in equal blocks
    #[arg(long, value_name = "A,B", value_delimiter = ',', value_parser = parse_size)]
    #[arg(default_value = "4,1KiB,64KiB,1MiB,16MiB")]
    sizes: Vec<usize>,
    /// i8, u8, i16, i32, u32, i64, u64, f16, bf16, f32 or f64; several, with commas; or all
    #[arg(long = "type", value_name = "TYPE", default_value = "f32")]
    #[arg(value_parser = |text: &str| parse_list(text, &DataType::ALL))]
    types: List<DataType>,
    /// sum, avg, prod, min, max, and, or, xor; several, with commas; or all
    #[arg(long = "op", value_name = "OP", default_value = "sum")]
    #[arg(value_parser = |text: &str| parse_list(text, &Op::ALL))]
    ops: List<Op>,
    /// How f32 travels in a reduction: exact, or as bf16 or f16 for half the bytes
    #[arg(long, value_name = "FORMAT", default_value = "exact")]
    wire: WireFormat,
    /// The root of a reduce or a broadcast
    #[arg(long, value_name = "RANK", default_value_t = 0)]
    root: Rank,
    /// How long each case is timed for
    #[arg(long, default_value = "500ms", value_parser = parse_duration)]
    time: Duration,
    /// The fewest timed calls in a case, however long they take
    #[arg(long, value_name = "N", default_value_t = 3)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::from(1..=MAX_ITERATIONS as u64))]
    min_iterations: usize,
    /// Print one JSON object a case
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    stock: stock::Args,
}

/// Under this name clap takes a `Vec` as one value.
type List<T> = Vec<T>;

fn parse_list<T>(text: &str, all: &[T]) -> Result<Vec<T>, UnknownName>
where
    T: Clone + std::str::FromStr<Err = UnknownName>,
{
    match text {
        "all" => Ok(all.to_vec()),
        _ => text.split(',').map(|name| name.trim().parse()).collect(),
    }
}

impl Args {
    /// Each type with each operation that it has, at each size.
    fn calls(&self, collective: Collective, workers: usize) -> anyhow::Result<Vec<Call>> {
        if collective == Collective::Barrier {
            return Ok(vec![Call::new(collective, DataType::U8, 0)]);
        }
        let ops = if collective.reduces() {
            &self.ops[..]
        } else {
            &[Op::Sum]
        };
        let mut kinds = Vec::new();
        for &dtype in &self.types {
            kinds.extend(
                ops.iter()
                    .filter(|op| op.supports(dtype))
                    .map(|&op| (dtype, op)),
            );
        }
        ensure!(
            !kinds.is_empty(),
            "{} is not defined for {}",
            ops[0],
            self.types[0]
        );
        let mut calls = Vec::new();
        for (dtype, op) in kinds {
            for &size in &self.sizes {
                let count = (size / dtype.size() / blocks(collective, workers)).max(size.min(1));
                let call = Call {
                    op,
                    wire: self.wire,
                    root: if collective.is_rooted() { self.root } else { 0 },
                    ..Call::new(collective, dtype, count as u64)
                };
                call.check(workers).map_err(anyhow::Error::msg)?;
                calls.push(call);
            }
        }
        Ok(calls)
    }
}

/// The blocks in a rank's larger buffer.
fn blocks(collective: Collective, workers: usize) -> usize {
    let (input, output) = collective.blocks(workers);
    input.max(output)
}

/// A line of results. Bandwidths are in GB/s, as nccl-tests defines them.
#[derive(Serialize)]
struct Row {
    collective: &'static str,
    workers: usize,
    hosts: usize,
    bytes: u64,
    count: u64,
    r#type: String,
    wire: String,
    op: Option<String>,
    root: Option<Rank>,
    iterations: usize,
    median_us: f64,
    min_us: f64,
    max_us: f64,
    algbw: f64,
    busbw: f64,
    wrong: u64,
    verified: bool,
}

impl Row {
    const HEAD: &str = "\
#       size       count  type  redop  root        time    algbw    busbw  #wrong
#        (B)  (elements)                           (us)   (GB/s)   (GB/s)";

    fn new(call: Call, (workers, hosts): (usize, usize), timing: &Timing) -> Self {
        let collective = call.collective;
        let bytes = call.count * (call.dtype.size() * blocks(collective, workers)) as u64;
        let algbw = bytes as f64 / timing.median() / 1e9;
        let others = (workers - 1) as f64 / workers as f64;
        let bus_factor = match collective {
            Collective::Allreduce => 2.0 * others,
            Collective::Reduce | Collective::Broadcast => 1.0,
            _ => others,
        };
        let microseconds = |seconds: f64| (seconds * 1e9).round() / 1e3;
        Self {
            collective: collective.name(),
            workers,
            hosts,
            bytes,
            count: call.count,
            r#type: call.dtype.to_string(),
            wire: call.wire_type().to_string(),
            op: collective.reduces().then(|| call.op.to_string()),
            root: collective.is_rooted().then_some(call.root),
            iterations: timing.seconds.len(),
            median_us: microseconds(timing.median()),
            min_us: microseconds(timing.seconds[0]),
            max_us: microseconds(timing.seconds[timing.seconds.len() - 1]),
            algbw,
            busbw: algbw * bus_factor,
            wrong: timing.wrong,
            verified: timing.wrong == 0,
        }
    }

    fn text(&self) -> String {
        let Self {
            bytes,
            count,
            median_us,
            algbw,
            busbw,
            wrong,
            ..
        } = self;
        let (dtype, op) = (&self.r#type, self.op.as_deref().unwrap_or("none"));
        let root = self.root.map_or(-1, i32::from);
        format!(
            "{bytes:>12}{count:>12}{dtype:>6}{op:>7}{root:>6}\
             {median_us:>12.1}{algbw:>9.3}{busbw:>9.3}{wrong:>8}"
        )
    }
}

/// Runs every case. Only rank 0 prints, but every rank fails if any saw a wrong element.
pub fn run(args: Args) -> anyhow::Result<u8> {
    let collective = args.collective.expect("clap requires it");
    let mut config = Config::from_env_or(args.rank, args.workers)?;
    let (workers, prints) = (config.workers, config.rank == 0);
    // Before the join, so that a mistake is not told only when all ranks have come.
    let calls = args.calls(collective, workers.max(1))?;
    config.switches = args.switch.unwrap_or(config.switches);
    config.job = args.job.unwrap_or(config.job);
    config.transport = args.transport.unwrap_or(config.transport);
    let effort = Effort {
        budget: args.time,
        min_iterations: args.min_iterations,
    };
    let mut hosts = workers;
    let mut time: Box<dyn FnMut(Call) -> anyhow::Result<Timing>> = if args.stock.stock {
        let mut bench = stock::Bench::join(&args.stock, &config, &calls)?;
        Box::new(move |call| bench.measure(call, effort.min_iterations))
    } else {
        let mut group = Group::join(&config)?;
        hosts = group.hosts().len();
        Box::new(move |call| measure(&mut group, call, effort))
    };
    let mut out = std::io::stdout();
    if prints && !args.json {
        let transport = match (config.transport, hosts) {
            (transport, _) if hosts == workers => transport.to_string(),
            (_, 1) => "shared memory on one host".into(),
            (transport, _) => {
                format!("shared memory on {hosts} hosts, and {transport} between them")
            }
        };
        writeln!(
            out,
            "# aggswitch {collective}, {workers} ranks, {transport}\n{}",
            Row::HEAD
        )?;
    }
    let mut wrong = 0;
    for call in calls {
        let row = Row::new(call, (workers, hosts), &time(call)?);
        wrong += row.wrong;
        match (prints, args.json) {
            (true, true) => writeln!(out, "{}", serde_json::to_string(&row)?)?,
            (true, false) => writeln!(out, "{}", row.text())?,
            (false, _) => {}
        }
    }
    ensure!(wrong == 0, "{wrong} elements were wrong");
    Ok(0)
}

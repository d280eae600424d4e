//! `aggswitch demo`: a whole rack and a checked allreduce, with no root and no other program.

mod bridged;
mod pattern;
mod simulated;

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;

use self::pattern::Pattern;
use crate::client::Transport;
use crate::io::units::{format_size, parse_probability, parse_size};
use crate::tools::lab::{self, Rack, UserNamespaceError};

/// The most that all workers' tensors may take together.
const MAX_MEMORY: usize = 16 << 30;
/// The size of the allreduce that is captured when no capture is asked for.
const SAMPLE: usize = 16 << 10;

/// Build a rack, run an allreduce through the switch, and check the sum
#[derive(clap::Args)]
pub struct Args {
    /// How many workers
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u16).range(1..=Rack::MAX_HOSTS as i64))]
    workers: u16,
    /// The size of each worker's tensor: f32, or u8 if it is no multiple of 4
    #[arg(long, default_value = "4MiB", value_parser = parse_size)]
    size: usize,
    /// How the workers' packets travel
    #[arg(long, default_value = "roce")]
    transport: Transport,
    /// Drop this share of packets, each way
    #[arg(long, default_value = "0", value_parser = parse_probability)]
    loss: f64,
    /// Capture one whole allreduce in this file [default: a small one, in a temporary file]
    #[arg(long, value_name = "FILE")]
    pcap: Option<PathBuf>,
    /// Use the in-process rack even where namespaces work
    #[arg(long)]
    in_process: bool,
    /// Print the result as one line of JSON
    #[arg(long)]
    json: bool,
}

/// What a rack is to do: an untimed allreduce, which may be captured, and then the timed ones.
struct Plan {
    pattern: Pattern,
    workers: usize,
    transport: Transport,
    loss: f64,
    first_size: usize,
    capture: Option<PathBuf>,
    size: usize,
    rounds: usize,
}

/// What it found.
struct Outcome {
    /// For each timed allreduce, what the slowest rank took.
    times: Vec<Duration>,
    verified: bool,
    /// Requests and answers that were sent again.
    resent: u64,
}

pub fn run(args: Args) -> anyhow::Result<u8> {
    let (workers, size) = (usize::from(args.workers), args.size);
    ensure!(
        [Transport::Roce, Transport::Udp].contains(&args.transport),
        "the demo's rack has no RDMA devices: use roce or udp"
    );
    ensure!(
        size <= MAX_MEMORY / workers,
        "the demo's tensors may take {} in all",
        format_size(MAX_MEMORY)
    );
    ensure!(args.loss <= 0.5, "the demo takes a loss of at most 50%");
    let sample = format!("aggswitch-demo-{:08x}.pcap", fastrand::u32(..));
    let sample = (!args.json).then(|| std::env::temp_dir().join(sample));
    let mut out = super::output::results(args.pcap.as_deref(), &[])?;
    let plan = Plan {
        pattern: Pattern::new(size, workers),
        workers,
        transport: args.transport,
        loss: args.loss,
        first_size: if args.pcap.is_some() {
            size
        } else {
            size.min(SAMPLE)
        },
        capture: args.pcap.or(sample),
        size,
        rounds: ((256 << 20) / (workers * size).max(1)).clamp(1, 21),
    };

    let why_not = match args.in_process {
        true => Some("as asked".into()),
        false => match lab::become_root_in_user_namespace() {
            Ok(()) => None,
            Err(UserNamespaceError::Io(error)) => return Err(error.into()),
            Err(forbidden) => Some(format!("since {forbidden}")),
        },
    };
    let mut outcome = match why_not {
        None => bridged::run(&plan)?,
        Some(_) => simulated::run(&plan)?,
    };
    outcome.times.sort();
    let median = outcome.times[outcome.times.len() / 2];
    let gbps = 8e-9 * size as f64 / median.as_secs_f64();

    if args.json {
        let result = serde_json::json!({
            "verified": outcome.verified,
            "median_us": 1e6 * median.as_secs_f64(),
            "gbps": gbps,
            "workers": workers,
            "bytes": size,
            "type": plan.pattern.dtype().to_string(),
            "transport": plan.transport.to_string(),
            "loss": plan.loss,
            "resent": outcome.resent,
            "rounds": plan.rounds,
            "rack": if why_not.is_none() { "bridge" } else { "in-process" },
            "pcap": plan.capture.as_ref().map(|path| path.to_string_lossy()),
        });
        writeln!(out, "{result}")?;
    } else {
        print(&mut out, &plan, &outcome, why_not, median, gbps)?;
    }
    Ok(u8::from(!outcome.verified))
}

fn print(
    out: &mut impl Write,
    plan: &Plan,
    outcome: &Outcome,
    why_not: Option<String>,
    median: Duration,
    gbps: f64,
) -> std::io::Result<()> {
    let workers = match plan.workers {
        1 => "1 worker".into(),
        count => format!("{count} workers"),
    };
    let frames = if plan.transport == Transport::Roce {
        "RoCEv2"
    } else {
        "UDP"
    };
    match why_not {
        None => writeln!(
            out,
            "Rack:     the switch and {workers}, each in a network namespace, on a Linux bridge"
        )?,
        Some(why) => writeln!(
            out,
            "Rack:     the switch and {workers} in one process with no kernel network, {why}"
        )?,
    }
    let (size, dtype) = (format_size(plan.size), plan.pattern.dtype());
    writeln!(
        out,
        "Ran:      an allreduce of {size} of {dtype} from each worker, summed in the switch, over {frames}"
    )?;
    if plan.loss > 0.0 {
        let (percent, resent) = (100.0 * plan.loss, outcome.resent);
        writeln!(
            out,
            "Loss:     {percent:.1}% of packets dropped each way; {resent} were sent again"
        )?;
    }
    match outcome.verified {
        true => writeln!(
            out,
            "Checked:  every element of the sum is exact on every worker"
        )?,
        false => writeln!(out, "Checked:  THE SUM IS WRONG")?,
    }
    writeln!(
        out,
        "Time:     {median:.2?} (median of {}), which is {gbps:.2} Gbit/s to and from each worker",
        plan.rounds
    )?;
    if let Some(path) = &plan.capture {
        let path = crate::protocol::text::printable(&path.to_string_lossy());
        writeln!(
            out,
            "Capture:  {path} holds an allreduce of {}",
            format_size(plan.first_size)
        )?;
        writeln!(
            out,
            "          Open it with `aggswitch inspect` or Wireshark."
        )?;
    }
    Ok(())
}

//! `aggswitch capture`: the packets of a running switch, into a file on this host.

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};

use super::output;
use super::remote::Remote;
use crate::io::units::parse_duration;

/// Write what a running switch receives and sends to a capture, until Ctrl-C
///
/// The capture holds the keys and the data of every job.
#[derive(clap::Args)]
pub struct Args {
    /// The pcap file to write
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
    /// Stop after this many frames
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    /// Stop after this long
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    duration: Option<Duration>,
    #[command(flatten)]
    remote: Remote,
    /// Print the totals as one line of JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<u8> {
    let token = (args.remote.token_file.as_deref(), "token");
    let mut results = output::results(Some(&args.output), &[token])?;
    let stop = async {
        let kinds = [SignalKind::terminate(), SignalKind::interrupt()];
        let [mut terminate, mut interrupt] =
            kinds.map(|kind| signal(kind).expect("these signals can be caught"));
        output::remark(format_args!("capturing to {:?}: Ctrl-C stops", args.output));
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
            () = tokio::time::sleep(args.duration.unwrap_or(Duration::MAX)) => {}
        }
    };
    let most = args.count.unwrap_or(u64::MAX);
    let totals = args.remote.connect()?.capture(&args.output, most, stop)?;
    let text = match args.json {
        true => serde_json::to_string(&totals)?,
        false => format!("{} frames written, {} lost", totals.frames, totals.lost),
    };
    writeln!(results, "{text}")?;
    Ok(0)
}

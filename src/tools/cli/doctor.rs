//! `aggswitch doctor`: this host's devices, and what will work on it.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::ensure;

use crate::io::sysfs;
use crate::tools::doctor::{Facts, Report, Topology};

/// Show this host's NICs, RDMA devices and GPUs, and what will and will not work here
#[derive(clap::Args)]
pub struct Args {
    /// Read devices from a copy of /sys; settings still come from this host
    #[arg(long, value_name = "DIR")]
    sysfs: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// Prints the report.
pub fn run(args: Args) -> anyhow::Result<u8> {
    let root = args.sysfs.as_deref().unwrap_or(sysfs::ROOT.as_ref());
    ensure!(
        ["class", "devices"]
            .iter()
            .any(|folder| root.join(folder).is_dir()),
        "{root:?} is not a sysfs: it has neither class nor devices"
    );
    let mut topology = Topology::read(root);
    if args.sysfs.is_none() {
        topology.ask_offloads();
    }
    let report = Report::new(topology, &Facts::gather());
    if args.json {
        writeln!(io::stdout(), "{}", serde_json::to_string(&report)?)?;
    } else {
        write!(io::stdout(), "{report}")?;
    }
    Ok(0)
}

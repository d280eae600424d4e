//! `aggswitch p4`: what the Tofino program needs from a config file.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, anyhow, bail};

use crate::server::config::Config;
use crate::tools::tofino::{Job, bfshell_script, default_ports};

/// Set up the Tofino program in p4/
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    Entries(Entries),
}

/// Print the BF Runtime table entries and multicast groups for a config's job, one to a line
#[derive(clap::Args)]
struct Entries {
    /// The switch's addresses and one switchml-roce job, as TOML
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// Each worker's device port (D_P in bfshell's `pm show`), in rank order [default: 0,4,8,…]
    #[arg(long, value_name = "A,B", value_delimiter = ',', value_parser = port)]
    ports: Option<Vec<u16>>,
    /// Print a script for `bfshell -b` that loads the entries
    #[arg(long)]
    bfshell: bool,
}

fn port(text: &str) -> Result<u16, &'static str> {
    (text.trim().parse()).map_err(|_| "a device port is a number, such as 132: see `pm show`")
}

/// Prints the entries, or nothing if the job does not fit the chip.
pub fn run(args: Args) -> anyhow::Result<u8> {
    let Command::Entries(args) = args.command;
    let mut text = lines(&args).with_context(|| format!("cannot use {:?}", args.config))?;
    if args.bfshell {
        text = bfshell_script(&text);
    }
    std::io::stdout().write_all(text.as_bytes())?;
    Ok(0)
}

fn lines(args: &Entries) -> anyhow::Result<String> {
    let config = Config::load(&args.config)?;
    let jobs = config.stock_jobs();
    let (spec, workers) = match &jobs[..] {
        [Some(job)] => job,
        [None] => bail!("the chip speaks switchml-roce, not the native protocol"),
        _ => bail!("the chip serves one job, and there are {}", jobs.len()),
    };
    let ports = (args.ports.clone()).unwrap_or_else(|| default_ports(workers.len()));
    let job = Job::new(&config.settings, spec, workers, &ports).map_err(|why| anyhow!(why))?;
    if args.ports.is_none() {
        tracing::info!("taking the workers to be on device ports {ports:?}; --ports names others");
    }
    let line = |entry| Ok(serde_json::to_string(&entry)? + "\n");
    job.entries().into_iter().map(line).collect()
}

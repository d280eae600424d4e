//! `aggswitch bench`: times collectives.

mod collective;
mod timing;
mod workload;

/// Be one rank of a checked benchmark of a collective
#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
#[group(skip)]
pub struct Args {
    #[command(flatten)]
    collective: collective::Args,
}

/// Runs the benchmark that was asked for.
pub fn run(args: Args) -> anyhow::Result<u8> {
    collective::run(args.collective)
}

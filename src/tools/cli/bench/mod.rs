//! `aggswitch bench`: times collectives, and the pipeline alone.

mod collective;
mod pipeline;
mod stock;
mod timing;
mod workload;

/// Be one rank of a checked benchmark of a collective
#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
#[group(skip)]
pub struct Args {
    #[command(flatten)]
    collective: collective::Args,
    #[command(subcommand)]
    other: Option<Other>,
}

#[derive(clap::Subcommand)]
enum Other {
    Pipeline(pipeline::Args),
}

/// Runs the benchmark that was asked for.
pub fn run(args: Args) -> anyhow::Result<u8> {
    match args.other {
        Some(Other::Pipeline(args)) => pipeline::run(args),
        None => collective::run(args.collective),
    }
}

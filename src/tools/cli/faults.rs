//! `aggswitch faults`: the faults that a running switch injects.

use std::io::Write;

use super::remote::Remote;
use crate::protocol::text::printable;
use crate::server::FaultRule;

/// Show, replace or clear the faults that a switch injects
///
/// A rule is settings between commas, such as loss=5%,rank=1,direction=down. The faults are loss,
/// duplicate, reorder and corrupt, each a probability, and delay, a time. job (its number), rank
/// and direction (up or down) choose the packets. A packet gets the first rule that matches it.
#[derive(clap::Args)]
pub struct Args {
    /// The rules to put in place of the present ones [default: only show those]
    #[arg(value_name = "RULE")]
    rules: Vec<FaultRule>,
    /// The seed of the random choices
    #[arg(long, default_value_t = 0, requires = "rules")]
    seed: u64,
    /// Remove every rule
    #[arg(long, conflicts_with = "rules")]
    clear: bool,
    #[command(flatten)]
    remote: Remote,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<u8> {
    let admin = args.remote.connect()?;
    let now = match args.clear || !args.rules.is_empty() {
        true => admin.set_faults(&args.rules, args.seed)?,
        false => admin.faults()?,
    };
    let text = if args.json {
        serde_json::json!({ "rules": now.rules, "seed": now.seed }).to_string()
    } else if now.rules.is_empty() {
        "no faults".into()
    } else {
        let lines = now.rules.iter().map(|rule| printable(rule) + "\n");
        format!("{}seed {}", lines.collect::<String>(), now.seed)
    };
    writeln!(std::io::stdout(), "{text}")?;
    Ok(0)
}

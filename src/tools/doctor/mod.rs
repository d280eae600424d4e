//! Looks at this host: how its devices hang together, and what will and will not work on it.

mod checks;
mod topology;
mod tree;

use std::fmt;

use serde::Serialize;

pub use checks::{Check, Facts, Verdict};
pub use topology::Topology;

/// All that `aggswitch doctor` says. It displays as a tree and a list.
#[derive(Debug, Serialize)]
pub struct Report {
    /// The devices.
    #[serde(flatten)]
    pub topology: Topology,
    /// What will work.
    pub checks: Vec<Check>,
}

impl Report {
    /// Judges a host by its devices and its settings.
    pub fn new(topology: Topology, facts: &Facts) -> Self {
        let checks = checks::run(&topology, facts);
        Self { topology, checks }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines = tree::lines(&self.topology);
        lines.push(String::new());
        for check in &self.checks {
            let verdict = match check.verdict {
                Verdict::Ok => "ok",
                Verdict::Note => "note",
                Verdict::Problem => "PROBLEM",
            };
            lines.push(format!("{verdict:8}{}: {}", check.name, check.finding));
            lines.extend(check.fix.iter().map(|fix| format!("{:8}fix: {fix}", "")));
        }
        // Whoever names an interface may put control characters in the name.
        let mut plain = lines
            .iter()
            .map(|line| line.replace(char::is_control, "\u{fffd}"));
        plain.try_for_each(|line| writeln!(out, "{line}"))
    }
}

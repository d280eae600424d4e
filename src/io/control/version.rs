//! Which workers and switches can work together.

use super::proto::Version;

/// It rises when either side comes to rely on something new in the other.
const PROTOCOL: u32 = 2;

impl Version {
    /// This build's as a worker, which relies on its switch to keep launches apart.
    pub fn of_worker() -> Self {
        Self {
            oldest: 2,
            ..Self::of_switch()
        }
    }

    /// This build's as a switch.
    pub fn of_switch() -> Self {
        Self {
            protocol: PROTOCOL,
            oldest: 1,
            release: env!("CARGO_PKG_VERSION").into(),
        }
    }

    /// Says what to upgrade if the two cannot work together. One that gave none is the first release.
    pub fn check(worker: Option<Self>, switch: Option<Self>) -> Result<(), String> {
        let first = || Self {
            protocol: 1,
            oldest: 1,
            release: "0.1.0".into(),
        };
        let (worker, switch) = (worker.unwrap_or_else(first), switch.unwrap_or_else(first));
        let older = match () {
            () if worker.protocol < switch.oldest => "worker",
            () if switch.protocol < worker.oldest => "switch",
            () => return Ok(()),
        };
        let [worker, switch] = [worker, switch].map(|side| {
            format!(
                "protocol {} (aggswitch {})",
                side.protocol,
                side.release.escape_default()
            )
        });
        Err(format!(
            "the worker speaks {worker} and the switch {switch}: upgrade the {older}"
        ))
    }
}

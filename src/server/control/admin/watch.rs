//! Looks at the switch now and then, and logs what has gone wrong since.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use crate::protocol::switch::{Drop, JobId};
use crate::protocol::wire::Rank;
use crate::server::control::Control;
use crate::server::status::{SwitchStatus, Symptom};

const EVERY: Duration = Duration::from_secs(2);
/// The seconds between two lines about one drop counter.
const DROPS_EVERY: f64 = 60.0;

#[derive(Default)]
struct Watcher {
    /// The diagnoses of the last look, and whether each has been logged.
    diagnoses: HashMap<(Symptom, Option<JobId>, Vec<Rank>), bool>,
    /// Each drop counter when it was last logged, and the switch's age then.
    drops: HashMap<String, (u64, f64)>,
}

pub(in crate::server::control) async fn watch(control: Arc<Control>) {
    let (mut watcher, mut ended) = (Watcher::default(), 0);
    loop {
        tokio::time::sleep(EVERY).await;
        let ended_now = control.registry().ended();
        let Some(status) = control.status().await else {
            return;
        };
        watcher.look(status);
        // The data threads have answered, so they have dropped the jobs that had ended.
        if std::mem::replace(&mut ended, ended_now) != ended_now {
            crate::io::heap::trim();
        }
    }
}

impl Watcher {
    fn look(&mut self, status: SwitchStatus) {
        // What is gone by the second look is not worth a line.
        let before = std::mem::take(&mut self.diagnoses);
        for found in status.diagnoses {
            let key = (found.symptom, found.job, found.ranks);
            let logged = before.get(&key);
            if logged == Some(&false) {
                tracing::warn!(id = found.job, "{}", found.text);
            }
            self.diagnoses.insert(key, logged.is_some());
        }

        let worth_a_line = |reason: &str| reason != Drop::NotForUs.name();
        for dropped in status.drops.iter().filter(|d| worth_a_line(&d.reason)) {
            let logged = self.drops.entry(dropped.reason.clone());
            let logged = logged.or_insert((0, -DROPS_EVERY));
            if dropped.packets > logged.0 && status.seconds >= logged.1 + DROPS_EVERY {
                let (reason, packets) = (&dropped.reason, dropped.packets - logged.0);
                tracing::info!(%reason, packets, "dropped: {}", dropped.explanation);
                *logged = (dropped.packets, status.seconds);
            }
        }
    }
}

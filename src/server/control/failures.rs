//! Jobs that have failed: for status, and for the ranks that had yet to arrive.
//!
//! Such a rank starts a new job of the same name, and so does a rerun. In a rerun the failed job's
//! own ranks come again. If none does, the new job's ranks are told what they missed.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::registry::{Job, Lock};
use crate::io::control::proto::Ended;
use crate::protocol::switch::JobId;
use crate::server::config::MAX_JOBS;

/// How many failed jobs status shows.
const SHOWN: usize = 8;
/// How long a rerun has to show that it is one.
const GRACE: Duration = Duration::from_secs(4);
/// How late a rank may come, if only the job's name says that it is that job's.
const LATEST_BY_NAME: Duration = Duration::from_secs(30);

/// A native job that an error ended.
#[derive(Debug)]
pub(super) struct Failure {
    pub id: JobId,
    pub name: String,
    pub at: Instant,
    pub ended: Ended,
    launch: String,
    lock: Lock,
    /// For each rank, whether it has yet to be told.
    untold: Vec<bool>,
}

#[derive(Debug, Default)]
pub(super) struct Failures(VecDeque<Failure>);

impl Failures {
    /// The last few, oldest first.
    pub fn latest(&self) -> impl Iterator<Item = &Failure> {
        self.0.iter().skip(self.0.len().saturating_sub(SHOWN))
    }

    pub fn note(&mut self, job: &Job, ended: &Ended) {
        if self.0.len() == MAX_JOBS {
            self.0.pop_front();
        }
        self.0.push_back(Failure {
            id: job.id,
            name: job.name.clone(),
            at: Instant::now(),
            ended: ended.clone(),
            launch: job.launch.clone(),
            lock: job.lock.clone(),
            untold: job.members.iter().map(Option::is_none).collect(),
        });
    }

    /// The failure that `job`, which was `formed` then, came after.
    pub fn missed_by(&mut self, job: &Job, formed: Instant) -> Option<Ended> {
        let failure = self.0.iter_mut().rfind(|failure| {
            job.is_called(&failure.name, &failure.launch)
                && failure.untold.len() == job.members.len()
                && failure.lock.check(&job.name, &job.lock).is_ok()
        })?;
        let late = formed.saturating_duration_since(failure.at);
        let is_of_launch = !job.launch.is_empty() && job.launch == failure.launch;
        let come = || (0..job.members.len()).filter(|&rank| job.members[rank].is_some());
        if come().any(|rank| !failure.untold[rank]) || !is_of_launch && late > LATEST_BY_NAME {
            failure.untold.fill(false);
            return None;
        } else if formed.elapsed() < GRACE {
            return None;
        }
        come().for_each(|rank| failure.untold[rank] = false);
        let (name, seconds, reason) = (&job.name, late.as_secs_f64(), &failure.ended.reason);
        let text = format!("job {name:?} failed {seconds:.1} s before this rank came: {reason}");
        Some(Ended {
            reason: text,
            ..failure.ended.clone()
        })
    }
}

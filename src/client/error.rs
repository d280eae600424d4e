//! Why a join or a collective failed.

use std::time::Duration;

use crate::protocol::collective::Disagreement;
use crate::protocol::wire::Rank;

/// Why a join or a collective failed. Its text names the cause.
///
/// After any but [`Invalid`](Self::Invalid) the job is over: the other ranks are told, each later
/// call gives the same error, and the output of the call that failed holds nothing of use.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument or setting is wrong. Nothing was sent.
    #[error("{0}")]
    Invalid(String),
    /// The switch would not let this rank join.
    #[error("the switch refused the join: {0}")]
    Refused(String),
    /// The switch cannot be reached, has died, or has ended the job.
    #[error("{0}")]
    Switch(String),
    /// Another rank died, failed, or left before a collective that needs it.
    #[error("{reason}")]
    Peer {
        /// That rank.
        rank: Rank,
        /// What happened to it, in a sentence that names it.
        reason: String,
    },
    /// Ranks made different calls.
    #[error("{0}")]
    Mismatch(Disagreement),
    /// A stock job's floats could not be quantised. The job goes on.
    #[error("{0}")]
    NotFinite(crate::protocol::worker::stock::NotFinite),
    /// Nothing moved for the whole timeout.
    #[error("timed out after {after:?}: {reason}")]
    Timeout {
        /// The timeout.
        after: Duration,
        /// The ranks that were awaited, if it was for ranks.
        waiting_for: Vec<Rank>,
        /// What was awaited.
        reason: String,
    },
    /// This rank's program stopped the job.
    #[error("interrupted")]
    Interrupted,
    /// This rank's program ended the job, for this reason.
    #[error("{0}")]
    Aborted(String),
    /// A socket or device of this host failed.
    #[error("{0}")]
    Io(String),
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::Io(error.to_string())
    }
}

//! Why a collective is not moving, as far as probes and their reports tell.
//!
//! Time is counted in probes, about ten a second, so that a pause of this process proves nothing.

use std::fmt;

use crate::protocol::text::Ranks;
use crate::protocol::wire::native::Bitmap;
use crate::protocol::wire::{Envelope, Rank};

/// After this many probes in a row, the rank asks whether its address has changed.
const SUSPICIOUS: u32 = 2;
/// After this many, it is no ordinary loss.
const BLOCKED: u32 = 20;
/// The reports in a row, each of which shows that data was lost again, that end a job.
const HOPELESS_LOSS: u32 = 150;
/// The unanswered probes that end a job: a little after heartbeats would, which know more.
const HOPELESS_SILENCE: u32 = 350;

/// Why a collective is not moving.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stall {
    /// These other ranks have not sent their part.
    WaitingFor(Vec<Rank>),
    /// The switch answers this rank's probes, but its messages of this size do not get through.
    DataLost(Rank, usize),
    /// Nothing comes from the switch to this rank.
    Silence(Rank),
}

impl fmt::Display for Stall {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::WaitingFor(ranks) => write!(out, "waiting for {}", Ranks(ranks)),
            Self::DataLost(rank, size) => write!(
                out,
                "small packets pass between rank {rank} and the switch, but its data does not: an MTU on the way has probably fallen below the {} bytes or more that passed at the join",
                size + Envelope::IP_UDP_LEN
            ),
            Self::Silence(rank) => write!(
                out,
                "nothing from the switch reaches rank {rank}: check its link, route and firewall"
            ),
        }
    }
}

/// What has happened since the last answer.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Watch {
    /// The probes since the last report.
    unanswered: u32,
    /// The reports in a row that showed this rank's requests or answers to be lost.
    losing: u32,
    /// The ranks that the last report waited for.
    waiting_for: Option<Bitmap>,
}

impl Watch {
    #[inline]
    pub fn progress(&mut self) {
        (self.unanswered, self.losing, self.waiting_for) = (0, 0, None);
    }

    pub fn probed(&mut self) {
        self.unanswered = self.unanswered.saturating_add(1);
    }

    pub fn report(&mut self, is_losing: bool, waiting_for: &Bitmap) {
        self.unanswered = 0;
        self.losing = self.losing.saturating_add(1) * u32::from(is_losing);
        self.waiting_for = Some(*waiting_for);
    }

    pub fn may_have_moved(&self) -> bool {
        self.unanswered >= SUSPICIOUS
    }

    pub fn is_blocked(&self) -> bool {
        self.unanswered.max(self.losing) > BLOCKED
    }

    pub fn is_cut_off(&self) -> bool {
        self.losing > HOPELESS_LOSS || self.unanswered > HOPELESS_SILENCE
    }

    pub fn stall(&self, rank: Rank, message_size: usize) -> Stall {
        let Some(waiting_for) = self.waiting_for.filter(|_| self.unanswered <= BLOCKED) else {
            return Stall::Silence(rank);
        };
        let others = waiting_for.iter().map(|other| other as Rank);
        let others = Vec::from_iter(others.filter(|&other| other != rank));
        match others.is_empty() || self.losing > SUSPICIOUS {
            true => Stall::DataLost(rank, message_size),
            false => Stall::WaitingFor(others),
        }
    }
}

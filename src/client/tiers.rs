//! What carries a rank's collectives: its host's shared memory, its lanes to the switches, or both.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{self, Ordering};
use std::time::Duration;

use super::error::Error;
use super::lanes::Lanes;
use super::session::Session;
use crate::io::control::proto::Waiting;
use crate::io::control::proto::worker_event::Event;
use crate::io::shared::Shared;
use crate::protocol::collective::Call;
use crate::protocol::host::{Board, HostTier, Layout};
use crate::protocol::text::Ranks;
use crate::protocol::wire::Rank;
use crate::protocol::worker::{Stall, Stats, Tensors};

/// After this long with no step, a rank tells the switch whom it waits for. The switch sees only
/// hosts, and only the ranks together know who is late.
const TELL_AFTER: Duration = Duration::from_millis(300);

impl Board for Shared {
    #[inline]
    fn load(&self, word: usize, order: Ordering) -> u64 {
        self.words()[word].load(order)
    }

    #[inline]
    fn store(&self, word: usize, value: u64, order: Ordering) {
        self.words()[word].store(value, order);
    }

    #[inline]
    fn fence(&self) {
        atomic::fence(Ordering::SeqCst);
    }

    fn ring(&self) {
        Shared::ring(self);
    }

    #[inline]
    fn bytes(&self) -> &[u8] {
        Shared::bytes(self)
    }

    #[inline]
    fn bytes_mut(&mut self) -> &mut [u8] {
        Shared::bytes_mut(self)
    }
}

pub(super) struct Tiers {
    /// `None` if every host has one rank.
    host: Option<HostTier<Shared>>,
    /// Only a host's leader has any, and only if there are other hosts.
    lanes: Lanes,
    /// When the host tier last took a step.
    stepped_at: Duration,
    /// Whom the switch has been told that this rank waits for.
    told: Option<Vec<Rank>>,
}

impl Tiers {
    pub fn new(host: Option<HostTier<Shared>>, lanes: Lanes) -> Self {
        Self {
            host,
            lanes,
            stepped_at: Duration::ZERO,
            told: None,
        }
    }

    /// Which ranks share a host, if any do.
    pub fn layout(&self) -> Option<&Layout> {
        self.host.as_ref().map(HostTier::layout)
    }

    pub fn stats(&self) -> Stats {
        self.lanes.stats()
    }

    /// Says what is wrong if they cannot carry `call`.
    #[inline]
    pub fn check_call(&self, call: Call) -> Result<(), String> {
        match &self.host {
            Some(host) if host.layout().hosts().len() == 1 => Ok(()),
            Some(host) => self.lanes.check_call(&host.outer(call)),
            None => self.lanes.check_call(&call),
        }
    }

    #[inline]
    pub fn begin(&mut self, now: Duration, number: u64, call: Call) {
        match &mut self.host {
            Some(host) => host.begin(number, call),
            None => self.lanes.begin(now, number, &call, None),
        }
        self.stepped_at = now;
    }

    /// Does some of what can be done, and says whether there was anything.
    #[inline]
    pub fn turn(&mut self, now: Duration, tensors: &mut impl Tensors) -> Result<bool, Error> {
        let Some(host) = &mut self.host else {
            return self.lanes.turn(now, tensors);
        };
        let mut any = host.turn(tensors).map_err(Error::Mismatch)?;
        if any {
            self.stepped_at = now;
        }
        if !self.lanes.is_empty() {
            while let Some((round, call, range)) = host.outbound() {
                self.lanes.begin(now, round, &call, Some(range));
            }
            any |= self.lanes.turn(now, host).map_err(|error| match error {
                Error::Mismatch(hosts) => Error::Mismatch(host.translate(hosts)),
                error => error,
            })?;
            host.returned(self.lanes.oldest());
        }
        Ok(any)
    }

    /// The number of the oldest call that has not ended.
    #[inline]
    pub fn oldest(&self) -> Option<u64> {
        match &self.host {
            Some(host) => host.oldest(),
            None => self.lanes.oldest(),
        }
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.lanes.deadline()
    }

    /// What to sleep on. `None` if something may have come already.
    pub fn descriptors(&mut self) -> io::Result<Option<Vec<BorrowedFd<'_>>>> {
        let mut ear = None;
        if let Some(host) = &mut self.host {
            host.board().listen();
            if !host.may_sleep(!self.lanes.is_empty()) {
                return Ok(None);
            }
            ear = Some(host.board().ear());
        }
        let descriptors = self.lanes.descriptors()?;
        Ok(descriptors.map(|links| links.into_iter().chain(ear).collect()))
    }

    /// Lets the switches' status say whether this rank's packets pass, and whom it waits for.
    #[inline]
    pub fn tell(&mut self, now: Duration, session: &Session) {
        self.lanes.tell_blocks(session);
        let is_stuck = now > self.stepped_at + TELL_AFTER;
        if !is_stuck && self.told.is_none() {
            return;
        }
        let (call, ranks) = self.awaited().filter(|_| is_stuck).unzip();
        if ranks != self.told {
            let waiting = Waiting {
                call: call.map(|call| call.to_string()).unwrap_or_default(),
                ranks: ranks.iter().flatten().map(|&rank| rank.into()).collect(),
            };
            session.send_all(&Event::Waiting(waiting));
            self.told = ranks;
        }
    }

    /// The call that the host tier is in, and the ranks that may be holding it up.
    fn awaited(&self) -> Option<(Call, Vec<Rank>)> {
        let host = self.host.as_ref()?;
        let (call, mut ranks) = host.awaited()?;
        if ranks.is_empty()
            && let Some(Stall::WaitingFor(hosts)) = self.lanes.stall()
        {
            let hosts = hosts
                .iter()
                .filter_map(|&index| host.layout().hosts().get(usize::from(index)));
            ranks = hosts.flatten().copied().collect();
            ranks.sort();
        }
        Some((call, ranks))
    }

    /// Gives the reason to stop waiting, if there is one.
    pub fn check_progress(
        &self,
        now: Duration,
        timeout: Duration,
        session: &Session,
    ) -> Result<(), Error> {
        self.lanes.check_paths()?;
        let (waiting_for, reason) = match (self.awaited(), self.lanes.stalled(now, timeout)) {
            (_, Some(stall @ (Stall::DataLost(..) | Stall::Silence(_)))) => {
                (Vec::new(), stall.to_string())
            }
            (None, Some(Stall::WaitingFor(ranks))) => (ranks, String::new()),
            (Some((_, seen)), _) if now > self.stepped_at.saturating_add(timeout) => {
                let late = Some(session.fate.absent()).filter(|late| !late.is_empty());
                (late.unwrap_or(seen), "waiting for the other hosts".into())
            }
            _ => return Ok(()),
        };
        Err(Error::Timeout {
            after: timeout,
            reason: match waiting_for.is_empty() {
                true => reason,
                false => format!("waiting for {}", Ranks(&waiting_for)),
            },
            waiting_for,
        })
    }
}

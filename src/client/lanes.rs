//! Stripes collectives over a rank's lanes, and moves their messages.

use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use super::error::Error;
use super::link::Link;
use super::session::Session;
use crate::io::control::proto::worker_event::Event;
use crate::protocol::collective::{Call, Collective};
use crate::protocol::worker::{Stall, Stats, Tensors, Worker};

/// A lane is worth its packets if it gets this many bytes.
const LEAST_STRIPE: u64 = 16 << 10;

/// A rank's way through one thread of one switch.
pub(super) struct Lane {
    pub worker: Worker,
    pub link: Box<dyn Link>,
    pub weight: u64,
    /// The number of its switch.
    pub switch: usize,
    /// Whether that has been told that its packets do not pass.
    pub is_blocked: bool,
}

pub(super) struct Lanes {
    lanes: Vec<Lane>,
    workers: usize,
    total_weight: u64,
}

impl Lanes {
    pub fn new(lanes: Vec<Lane>, workers: usize) -> Self {
        Self {
            total_weight: lanes.iter().map(|lane| lane.weight).sum(),
            lanes,
            workers,
        }
    }

    pub fn stats(&self) -> Stats {
        let stats = |lane: &Lane| Stats {
            receive_errors: lane.link.receive_errors(),
            ..lane.worker.stats()
        };
        self.lanes.iter().map(stats).sum()
    }

    /// Says what is wrong if the lanes cannot carry `call`.
    pub fn check_call(&self, call: &Call) -> Result<(), String> {
        self.lanes
            .iter()
            .try_for_each(|lane| lane.worker.check(call))
    }

    pub fn begin(&mut self, now: Duration, number: u64, call: &Call) {
        let (count, mut before) = (self.lanes.len(), 0);
        for (index, lane) in self.lanes.iter_mut().enumerate() {
            let weights = before..before + lane.weight;
            before = weights.end;
            let range = stripe(call, self.workers, count, weights, self.total_weight);
            // The first lane always takes part, so ranks that disagree on the length meet there.
            if index == 0 || !range.is_empty() {
                lane.worker.begin(now, number, call, range);
            }
        }
    }

    /// Sends what is due and takes some of what has come. Says whether anything had.
    #[inline]
    pub fn turn(&mut self, now: Duration, tensors: &mut impl Tensors) -> Result<bool, Error> {
        let mut any = false;
        for lane in self.lanes.iter_mut().filter(|lane| !lane.worker.is_done()) {
            any |= lane.turn(now, tensors)?;
        }
        Ok(any)
    }

    /// The number of the oldest call that has not ended.
    #[inline]
    pub fn oldest(&self) -> Option<u64> {
        self.lanes
            .iter()
            .filter_map(|lane| lane.worker.oldest())
            .min()
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.lanes
            .iter()
            .filter_map(|lane| lane.worker.deadline())
            .min()
    }

    /// What to sleep on. `None` if something may have come already.
    pub fn descriptors(&mut self) -> io::Result<Option<Vec<BorrowedFd<'_>>>> {
        let busy = self.lanes.iter_mut().filter(|lane| !lane.worker.is_done());
        busy.map(|lane| lane.link.prepare_to_wait()).collect()
    }

    /// Lets each switch's status say whether this rank's packets pass.
    pub fn tell_blocks(&mut self, session: &Session) {
        for lane in &mut self.lanes {
            if lane.is_blocked != lane.worker.is_blocked() {
                lane.is_blocked ^= true;
                let trouble = lane.is_blocked.then(|| lane.trouble());
                session.send(lane.switch, Event::Blocked(trouble.unwrap_or_default()));
            }
        }
    }

    /// Gives the reason to stop waiting, if there is one.
    pub fn check_progress(&self, now: Duration, timeout: Duration) -> Result<(), Error> {
        if let Some(lane) = self.lanes.iter().find(|lane| lane.worker.is_cut_off()) {
            return Err(Error::Switch(lane.trouble()));
        }
        let is_stalled = |lane: &&Lane| {
            !lane.worker.is_done() && now.saturating_sub(lane.worker.last_progress()) > timeout
        };
        let Some(lane) = self.lanes.iter().find(is_stalled) else {
            return Ok(());
        };
        let stall = lane.worker.stall();
        Err(Error::Timeout {
            after: timeout,
            reason: stall.to_string(),
            waiting_for: match stall {
                Stall::WaitingFor(ranks) => ranks,
                _ => Vec::new(),
            },
        })
    }
}

impl Lane {
    fn trouble(&self) -> String {
        let refusal = self
            .link
            .refusal()
            .map(|error| format!(" (sending said: {error})"));
        format!("{}{}", self.worker.stall(), refusal.unwrap_or_default())
    }

    #[inline]
    fn turn(&mut self, now: Duration, tensors: &mut impl Tensors) -> Result<bool, Error> {
        let (mut sent, was_idle) = (Ok(()), self.worker.is_idle());
        self.worker.transmit(now, tensors, |messages| {
            if let Err(error) = self.link.send(messages) {
                sent = Err(error);
            }
        });
        sent?;
        if was_idle && !self.worker.is_idle() {
            // Nothing can have come yet, and the switch may need this core to answer.
            return Ok(false);
        }
        let mut agreed = Ok(());
        let any = self.link.receive(&mut |message| {
            if let Err(disagreement) = self.worker.receive(now, message, tensors) {
                agreed = Err(Error::Mismatch(disagreement));
            }
        })?;
        agreed.map(|()| any)
    }
}

/// The part of a call for the lane that holds `weights` of the `total`, among `lanes`.
fn stripe(
    call: &Call,
    workers: usize,
    lanes: usize,
    weights: Range<u64>,
    total: u64,
) -> Range<u64> {
    let extent = call.extent(workers);
    let copies = if call.collective == Collective::AllToAll {
        workers as u64
    } else {
        1
    };
    let is_small = extent * copies < LEAST_STRIPE * lanes as u64;
    let cut = |weight: u64| match weight {
        0 => 0,
        _ if is_small || weight == total => extent,
        // Whole elements of any type.
        _ => (u128::from(extent) * u128::from(weight) / u128::from(total)) as u64 & !7,
    };
    cut(weights.start)..cut(weights.end)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::reduce::DataType;

    #[test]
    fn stripes_follow_weights_and_small_calls_take_the_first_lane() {
        let stripes = |count| {
            let call = Call::new(Collective::Allreduce, DataType::U8, count);
            [0..1, 1..4].map(|weights| stripe(&call, 8, 2, weights, 4))
        };
        assert_eq!(stripes(1_000_003), [0..250_000, 250_000..1_000_003]);
        assert_eq!(stripes(1000), [0..1000, 1000..1000]);
    }
}

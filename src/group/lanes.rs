//! Runs a collective: stripes it over the lanes, and moves their messages until all are done.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::session::Session;
use super::{Config, Error, Interrupt};
use crate::collective::{Call, Collective};
use crate::control::proto::Leave;
use crate::control::proto::worker_event::Event;
use crate::port::float::DefaultMode;
use crate::port::link::Link;
use crate::worker::{Stall, Stats, Tensor, Worker};

/// How often a call that waits looks for a reason to give up.
pub(super) const CHECK_EVERY: Duration = Duration::from_millis(50);
/// After its last message a rank polls this long, giving way to any other thread, before it sleeps.
const POLL_FOR: Duration = Duration::from_micros(200);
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

/// All that a rank needs to run collectives. Dropping it leaves the job.
pub(super) struct Lanes {
    pub session: Session,
    lanes: Vec<Lane>,
    workers: usize,
    pub timeout: Duration,
    interrupt: Option<Interrupt>,
    epoch: Instant,
    /// How many collectives have finished.
    finished: u64,
    /// What stands for the calls that were refused since the last that ran.
    pub owed: Vec<Call>,
}

impl Lanes {
    pub fn join(config: &Config) -> Result<Self, Error> {
        let (session, lanes) = super::join::join(config)?;
        Ok(Self {
            session,
            lanes,
            workers: config.workers,
            timeout: config.timeout,
            interrupt: config.interrupt.clone(),
            epoch: Instant::now(),
            finished: 0,
            owed: Vec::new(),
        })
    }

    pub fn stats(&self) -> Stats {
        let stats = |lane: &Lane| Stats {
            receive_errors: lane.link.receive_errors(),
            ..lane.worker.stats()
        };
        self.lanes.iter().map(stats).sum()
    }

    pub fn run(&mut self, tensor: &mut Tensor<'_>) -> Result<(), Error> {
        let call = *tensor.call();
        for lane in &self.lanes {
            lane.worker.check(&call).map_err(Error::Invalid)?;
        }
        let _mode = DefaultMode::enter();
        for call in std::mem::take(&mut self.owed) {
            let nothing = Tensor::new(
                call,
                0,
                self.workers,
                crate::worker::Buffers::InPlace(&mut []),
            );
            self.run(&mut nothing.expect("it moves no data"))?;
        }
        let outcome = self
            .session
            .fate
            .check_collective(self.finished)
            .and_then(|()| self.drive(&call, tensor));
        self.finished += u64::from(outcome.is_ok());
        outcome.map_err(|error| self.session.fate.fail(error))
    }

    fn drive(&mut self, call: &Call, tensor: &mut Tensor<'_>) -> Result<(), Error> {
        let mut now = self.epoch.elapsed();
        let total: u64 = self.lanes.iter().map(|lane| lane.weight).sum();
        let (count, mut before) = (self.lanes.len(), 0);
        for (index, lane) in self.lanes.iter_mut().enumerate() {
            let range = stripe(
                call,
                self.workers,
                count,
                before..before + lane.weight,
                total,
            );
            before += lane.weight;
            // The first lane always takes part, so ranks that disagree on the length meet there.
            if index == 0 || !range.is_empty() {
                lane.worker.begin(now, call, range);
            }
        }

        let (mut heard_at, mut checked_at) = (now, now);
        loop {
            let (mut any, mut done) = (false, true);
            for lane in self.lanes.iter_mut().filter(|lane| !lane.worker.is_done()) {
                any |= lane.turn(now, tensor)?;
                done &= lane.worker.is_done();
            }
            if done {
                self.tell_blocks();
                return Ok(());
            }
            if any {
                heard_at = now;
            } else if now < heard_at + POLL_FOR {
                std::thread::yield_now();
            } else {
                self.session.fate.check_collective(self.finished)?;
                self.sleep()?;
            }
            now = self.epoch.elapsed();
            if now >= checked_at + CHECK_EVERY {
                checked_at = now;
                self.check(now)?;
            }
        }
    }

    /// Lets each switch's status say whether this rank's packets pass.
    fn tell_blocks(&mut self) {
        for lane in &mut self.lanes {
            if lane.is_blocked != lane.worker.is_blocked() {
                lane.is_blocked ^= true;
                let trouble = lane.is_blocked.then(|| lane.trouble());
                self.session
                    .send(lane.switch, Event::Blocked(trouble.unwrap_or_default()));
            }
        }
    }

    fn sleep(&mut self) -> Result<(), Error> {
        let now = self.epoch.elapsed();
        let (mut until, mut descriptors) = (now + CHECK_EVERY, Vec::new());
        for lane in self.lanes.iter_mut().filter(|lane| !lane.worker.is_done()) {
            until = lane
                .worker
                .deadline()
                .map_or(until, |deadline| deadline.min(until));
            match lane.link.prepare_to_wait()? {
                Some(descriptor) => descriptors.push(descriptor),
                None => return Ok(()),
            }
        }
        Ok(crate::port::wait(
            descriptors.into_iter(),
            until.saturating_sub(now),
        )?)
    }

    /// Gives the reason to stop waiting, if there is one.
    fn check(&mut self, now: Duration) -> Result<(), Error> {
        self.tell_blocks();
        self.session.fate.check_collective(self.finished)?;
        if self
            .interrupt
            .as_ref()
            .is_some_and(|interrupt| interrupt.0())
        {
            return Err(Error::Interrupted);
        }
        if let Some(lane) = self.lanes.iter().find(|lane| lane.worker.is_cut_off()) {
            return Err(Error::Switch(lane.trouble()));
        }
        let is_stalled = |lane: &&Lane| {
            !lane.worker.is_done() && now.saturating_sub(lane.worker.last_progress()) > self.timeout
        };
        let Some(lane) = self.lanes.iter().find(is_stalled) else {
            return Ok(());
        };
        let stall = lane.worker.stall();
        Err(Error::Timeout {
            after: self.timeout,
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

    /// Sends what is due and takes some of what has come. Says whether anything had.
    #[inline]
    fn turn(&mut self, now: Duration, tensor: &mut Tensor<'_>) -> Result<bool, Error> {
        let (mut sent, was_idle) = (Ok(()), self.worker.is_idle());
        self.worker.transmit(now, tensor, |messages| {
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
            if let Err(disagreement) = self.worker.receive(now, message, tensor) {
                agreed = Err(Error::Mismatch(disagreement));
            }
        })?;
        agreed.map(|()| any)
    }
}

impl Drop for Lanes {
    fn drop(&mut self) {
        let collectives = self.finished;
        if self.session.fate.check().is_ok() {
            self.session.send_all(&Event::Leave(Leave { collectives }));
        }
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
    use crate::reduce::DataType;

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

//! A simulated host of several ranks, which take their steps in any order.

use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use super::{Error, Options, Program};
use crate::protocol::host::{Board, HostTier, Layout, Shape};
use crate::protocol::wire::Hashed;
use crate::protocol::wire::native::Outgoing;
use crate::protocol::worker::{Tensor, Worker};

/// The ranks run one at a time, and the bytes go to whichever does.
#[derive(Debug)]
pub(super) struct Plain {
    words: Rc<[AtomicU64]>,
    bytes: Vec<u8>,
}

impl Board for Plain {
    fn load(&self, word: usize, order: Ordering) -> u64 {
        self.words[word].load(order)
    }

    fn store(&self, word: usize, value: u64, order: Ordering) {
        self.words[word].store(value, order);
    }

    fn fence(&self) {}

    fn ring(&self) {}

    fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.bytes
    }
}

/// The tiers of the ranks of `host`. The first is the leader's, and has the bytes between steps.
pub(super) fn tiers(layout: &Layout, host: usize, round: usize) -> Vec<HostTier<Plain>> {
    let shape = Shape::with(layout, host, round, 2);
    let words: Rc<[_]> = (0..shape.words()).map(|_| AtomicU64::new(0)).collect();
    let mut bytes = vec![0; shape.bytes()];
    let tier = |&rank| {
        let (words, bytes) = (Rc::clone(&words), std::mem::take(&mut bytes));
        HostTier::new(Plain { words, bytes }, shape, layout.clone(), rank)
    };
    layout.hosts()[host].iter().map(tier).collect()
}

pub(super) struct Host<'a> {
    pub worker: Worker,
    pub tiers: Vec<HostTier<Plain>>,
    pub tensors: Vec<Vec<Tensor<'a>>>,
    pub options: Options,
    pub rng: fastrand::Rng,
    pub stepped_at: Duration,
    pub outcome: Result<(), Error>,
}

impl Host<'_> {
    fn turn(&mut self, place: usize) -> Result<bool, Error> {
        let bytes = std::mem::take(&mut self.tiers[0].board().bytes);
        self.tiers[place].board().bytes = bytes;
        let any = self.tiers[place].turn(&mut self.tensors[place]);
        self.tiers[0].board().bytes = std::mem::take(&mut self.tiers[place].board().bytes);
        any.map_err(Error::Mismatch)
    }
}

impl Program for Host<'_> {
    fn receive(&mut self, now: Duration, message: Hashed<'_>) {
        if let Err(hosts) = self.worker.receive(now, message, &mut self.tiers[0]) {
            self.outcome = Err(Error::Mismatch(self.tiers[0].translate(hosts)));
        }
    }

    fn step(&mut self, now: Duration, send: impl FnMut(&[Outgoing<'_>])) -> Option<Duration> {
        self.outcome.as_ref().ok()?;
        self.tiers[0].returned(self.worker.oldest());
        for _ in 0..self.rng.usize(..4 * self.tiers.len()) {
            let place = self.rng.usize(..self.tiers.len());
            match self.turn(place) {
                Ok(true) => self.stepped_at = now,
                Ok(false) => {}
                Err(error) => self.outcome = Err(error),
            }
        }
        self.tiers.iter().find_map(HostTier::oldest)?;
        let leader = &mut self.tiers[0];
        while leader.layout().hosts().len() > 1
            && let Some((round, call, range)) = leader.outbound()
        {
            self.worker.begin(now, round, &call, range);
        }
        self.worker.transmit(now, leader, send);
        if now > self.stepped_at + self.options.timeout {
            self.outcome = Err(Error::Timeout(self.worker.stall()));
        }
        let soon = now + Duration::from_micros(50);
        Some(self.worker.deadline().map_or(soon, |due| due.min(soon)))
    }
}

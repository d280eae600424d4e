//! A native job's slots: each holds the requests of one sequence number until all have come.

use std::time::Duration;

use super::Geometry;
use super::answers::{Answers, Pages};
use crate::protocol::collective::{Chunk, Tiers};
use crate::protocol::switch::Drop;
use crate::protocol::switch::status::Waiting;
use crate::protocol::wire::native::{Descriptor, Header, Kind, Message, Mismatch};
use crate::protocol::wire::{Hashed, Rank};

/// In `Slots::held`: the rank's request has not come.
const ABSENT: u32 = u32::MAX;

/// Where a sequence number stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Standing {
    /// Its slot has completed a later round, so every rank has had its answer.
    Past,
    /// Its slot keeps its answers.
    Answered,
    /// Its slot takes its requests.
    Open,
    /// Its slot has not finished the round before, so no rank may have sent it.
    Future,
}

/// What a request did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    Held,
    Completed,
    /// It was answered before.
    Answered,
    Mismatch(Mismatch),
}

/// What the first request of a round said.
#[derive(Clone, Copy, Debug, Hash)]
struct Round {
    first: Rank,
    descriptor: Descriptor,
    chunk: Chunk,
    opened: Duration,
    arrived: usize,
}

#[derive(Clone, Debug, Hash)]
struct Slot {
    /// The sequence number whose requests it takes.
    sequence: u64,
    round: Option<Round>,
}

#[derive(Debug, Hash)]
pub(super) struct Slots {
    geometry: Geometry,
    workers: usize,
    has_tiers: bool,
    slots: Vec<Slot>,
    /// For each slot and rank, the buffer that holds its body.
    held: Vec<u32>,
    /// A window of buffers for each rank, shared so that the warmest is used next.
    buffers: Vec<u8>,
    stride: usize,
    free: Vec<u32>,
    /// How many buffers each rank has.
    in_use: Vec<usize>,
    answers: Answers,
    completed: u64,
}

impl Slots {
    pub fn new(workers: usize, geometry: Geometry, tiers: Option<Tiers>, shared: Pages) -> Self {
        let slot = |sequence| Slot {
            sequence,
            round: None,
        };
        let buffers = workers * geometry.window;
        let stride = geometry.body_size().next_multiple_of(64);
        Self {
            geometry,
            workers,
            has_tiers: tiers.is_some(),
            slots: (0..geometry.slots as u64).map(slot).collect(),
            held: vec![ABSENT; geometry.slots * workers],
            buffers: vec![0; buffers * stride],
            stride,
            free: (0..buffers as u32).rev().collect(),
            in_use: vec![0; workers],
            answers: Answers::new(workers, tiers, geometry.slots, geometry.body_size(), shared),
            completed: 0,
        }
    }

    pub fn geometry(&self) -> &Geometry {
        &self.geometry
    }

    /// How many rounds have completed. Its low 16 bits are the latest serial.
    pub fn completed(&self) -> u64 {
        self.completed
    }

    #[inline]
    fn index(&self, sequence: u64) -> usize {
        sequence as usize & (self.slots.len() - 1)
    }

    #[inline]
    pub fn standing(&self, sequence: u64) -> Standing {
        match self.slots[self.index(sequence)].sequence {
            open if sequence == open => Standing::Open,
            open if sequence > open => Standing::Future,
            open if sequence + self.slots.len() as u64 == open => Standing::Answered,
            _ => Standing::Past,
        }
    }

    /// Takes a request from a rank of the job.
    #[inline]
    pub fn contribute(&mut self, now: Duration, request: &Message<'_>) -> Result<Outcome, Drop> {
        let Message { header, body, .. } = *request;
        let (rank, sequence) = (header.rank.get(), header.sequence.get());
        match self.standing(sequence) {
            Standing::Open => {}
            #[cfg(test)]
            _ if crate::protocol::switch::UNGUARDED.get() => {}
            Standing::Answered => return Ok(Outcome::Answered),
            Standing::Past => return Err(Drop::LateCopy),
            Standing::Future => return Err(Drop::OverWindow),
        }
        let (index, workers, stride) = (self.index(sequence), self.workers, self.stride);
        let slot = &mut self.slots[index];
        let held = &mut self.held[index * workers..][..workers];
        if held[usize::from(rank)] != ABSENT {
            return Err(Drop::Duplicate);
        }

        let round = match &mut slot.round {
            Some(round) if round.descriptor == header.descriptor => round,
            Some(round) if round.arrived > 0 => {
                return Ok(Outcome::Mismatch(Mismatch {
                    ranks: [round.first.into(), rank.into()],
                    descriptors: [round.descriptor, header.descriptor],
                }));
            }
            round => {
                let is_valid = |chunk: &Chunk| {
                    chunk.is_valid(workers, self.geometry.body_size(), self.has_tiers)
                };
                let chunk = Chunk::decode(&header.descriptor).filter(is_valid);
                round.insert(Round {
                    first: rank,
                    descriptor: header.descriptor,
                    chunk: chunk.ok_or(Drop::BadHeader)?,
                    opened: now,
                    arrived: 0,
                })
            }
        };
        if body.len() != round.chunk.request_len(rank, workers) {
            return Err(Drop::BadLength);
        }

        if round.arrived + 1 < workers {
            let in_use = &mut self.in_use[usize::from(rank)];
            if *in_use == self.geometry.window {
                return Err(Drop::OverWindow);
            }
            let buffer = self.free.pop().expect("a window for each rank");
            self.buffers[buffer as usize * stride..][..body.len()].copy_from_slice(body);
            held[usize::from(rank)] = buffer;
            *in_use += 1;
            round.arrived += 1;
            return Ok(Outcome::Held);
        }

        // The last request is read where it lies.
        self.completed += 1;
        let chunk = &round.chunk;
        let requests = held.iter().enumerate().map(|(rank, &buffer)| match buffer {
            ABSENT => body,
            _ => {
                &self.buffers[buffer as usize * stride..]
                    [..chunk.request_len(rank as Rank, workers)]
            }
        });
        let answer = Header::new(Kind::Answer, header.key(), self.completed as u16, sequence);
        let answer = answer.describing(header.descriptor);
        self.answers.compute(index, (&answer, chunk), requests);

        for (buffer, in_use) in held.iter_mut().zip(&mut self.in_use) {
            if *buffer != ABSENT {
                self.free.push(std::mem::replace(buffer, ABSENT));
                *in_use -= 1;
            }
        }
        slot.round = None;
        slot.sequence += self.geometry.slots as u64;
        Ok(Outcome::Completed)
    }

    /// The answer to `rank` for a sequence number that is [`Standing::Answered`].
    #[inline]
    pub fn answer(&self, sequence: u64, rank: Rank) -> Hashed<'_> {
        self.answers.message(self.index(sequence), rank)
    }

    pub fn shared_answers(&self) -> (&[u8], usize) {
        self.answers.shared()
    }

    /// The serial of a sequence number that is [`Standing::Answered`].
    pub fn serial(&self, sequence: u64) -> u16 {
        self.answers.serial(self.index(sequence))
    }

    /// Whether `rank`'s request is still to come for a sequence number that is open.
    pub fn lacks(&self, sequence: u64, rank: Rank) -> bool {
        self.standing(sequence) == Standing::Open
            && self.held[self.index(sequence) * self.workers + usize::from(rank)] == ABSENT
    }

    /// The ranks whose requests an open sequence number waits for.
    pub fn waiting_for(&self, sequence: u64) -> impl Iterator<Item = Rank> {
        (0..self.workers as Rank).filter(move |&rank| self.lacks(sequence, rank))
    }

    /// The lowest sequence number that some ranks have sent and others have not.
    pub fn oldest(&self, now: Duration) -> Option<Waiting> {
        let rounds = self.slots.iter().filter_map(|slot| {
            Some((slot.sequence, slot.round.filter(|round| round.arrived > 0)?))
        });
        let (sequence, round) = rounds.min_by_key(|&(sequence, _)| sequence)?;
        Some(Waiting {
            slot: self.index(sequence),
            seconds: now.saturating_sub(round.opened).as_secs_f64(),
            waiting_for: self.waiting_for(sequence).collect(),
            call: Some(round.chunk.call.to_string()),
        })
    }
}

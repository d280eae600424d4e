//! Tells a new contribution from a resend, and counts a set's contributions.

use crate::protocol::wire::Rank;

/// What a contribution is to its set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Contribution {
    /// The set does not have it yet.
    New {
        /// It replaces the old sum.
        first: bool,
        /// It completes the new one.
        last: bool,
    },
    /// The set has it.
    Resend {
        /// The sum is complete.
        complete: bool,
    },
}

/// The workers seen in the two sets of a slot.
#[derive(Clone, Debug, Hash)]
pub(super) struct Bitmaps {
    /// The set that each worker is marked in. A mark in one set clears that in the other.
    marked: Vec<Option<u8>>,
    /// The contributions in each set's sum. A sum stays complete as workers are unmarked.
    counts: [usize; 2],
}

impl Bitmaps {
    pub fn new(workers: usize) -> Self {
        Self {
            marked: vec![None; workers],
            counts: [0; 2],
        }
    }

    pub fn check(&mut self, rank: Rank, set: usize) -> Contribution {
        let workers = self.marked.len();
        let count = &mut self.counts[set];
        if self.marked[usize::from(rank)].replace(set as u8) == Some(set as u8) {
            let complete = *count == workers;
            return Contribution::Resend { complete };
        }
        *count = *count % workers + 1;
        Contribution::New {
            first: *count == 1,
            last: *count == workers,
        }
    }

    /// The ranks that an incomplete set waits for.
    pub fn waiting_for(&self) -> Option<Vec<Rank>> {
        let is_open = |count: &usize| (1..self.marked.len()).contains(count);
        let open = Some(self.counts.iter().position(is_open)? as u8);
        let ranks = (0..).zip(&self.marked);
        Some(
            ranks
                .filter(|&(_, &set)| set != open)
                .map(|(rank, _)| rank)
                .collect(),
        )
    }
}

//! The memory that a host's ranks share: flags that order their steps, and buffers for a few rounds.

use std::ops::Range;
use std::sync::atomic::Ordering;

use super::layout::Layout;

/// The words from one writer's flags to the next: two cache lines, since they are fetched in pairs.
const LINE: usize = 16;
/// Set by a rank that is going to sleep, and cleared by whoever rings.
pub(super) const ASLEEP: usize = 0;
/// How many rounds have come back from the switch.
pub(super) const RETURNED: usize = LINE;

/// A rank's flags in one buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Flag {
    /// One more than the round that it has put in.
    Staged,
    /// One more than the round of which it has folded its slice.
    Folded,
    /// The two halves of the call that the round belongs to.
    Call0,
    Call1,
}

/// One rank's view of the shared memory, all zero at first.
pub trait Board {
    /// Reads a flag.
    fn load(&self, word: usize, order: Ordering) -> u64;
    /// Writes one.
    fn store(&self, word: usize, value: u64, order: Ordering);
    /// Orders this rank's earlier writes before its later reads.
    fn fence(&self);
    /// Wakes every rank that sleeps.
    fn ring(&self);
    /// The buffers. Which parts a rank may touch, and when, is what the flags decide.
    fn bytes(&self) -> &[u8];
    /// The same, to write to.
    fn bytes_mut(&mut self) -> &mut [u8];
    /// Tells a checker of an access to them.
    fn note(&self, _range: &Range<usize>, _writes: bool) {}
}

/// The sizes of a host's board, and where everything lies on it.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    ranks: usize,
    /// The bytes of one round. Every host must have the same.
    pub(super) round: usize,
    /// How many rounds a rank may have put in and not taken out: a power of two.
    pub(super) ahead: u64,
    /// The distance between ranks' slots, and the room for what goes to the switch or comes back.
    stride: usize,
    room: usize,
    has_switch: bool,
}

impl Shape {
    /// The shape for `host`, when the job has so many `lanes` between its hosts.
    pub fn new(layout: &Layout, host: usize, lanes: usize) -> Self {
        match layout.hosts() {
            // What all the ranks have in hand stays in a shared cache.
            [ranks] => Self::with(
                layout,
                host,
                ((8 << 20) / ranks.len()).clamp(64 << 10, 512 << 10),
                2,
            ),
            // The link must stay busy while ranks wait for a core, and each lane get whole batches.
            _ => Self::with(layout, host, (lanes << 16).clamp(256 << 10, 4 << 20), 4),
        }
    }

    /// The same, with rounds of about `round` bytes and this many `ahead`.
    pub fn with(layout: &Layout, host: usize, round: usize, ahead: u64) -> Self {
        let (hosts, largest) = (layout.hosts().len(), layout.tiers().largest_host);
        let round = round.next_multiple_of(64);
        // No power of two, which would crowd cache sets.
        let pad = |len: usize| len.next_multiple_of(128) + 384;
        Self {
            ranks: layout.hosts()[host].len(),
            round,
            ahead,
            stride: pad(round),
            // An all-to-all needs a byte for each pair of ranks.
            room: pad(round.max(hosts * largest * largest)),
            has_switch: hosts > 1,
        }
    }

    /// How many flags there are.
    pub fn words(&self) -> usize {
        LINE * (2 + self.buffers() * self.ranks)
    }

    /// How many bytes there are behind them.
    pub fn bytes(&self) -> usize {
        self.buffers() * self.buffer_len()
    }

    /// A rank that has taken round k out has seen all put it in, so all have taken round k - `ahead`.
    /// The round that it may then put in is 2 x `ahead` after that one, and can have its buffer.
    #[inline]
    fn buffers(&self) -> usize {
        2 * self.ahead as usize
    }

    #[inline]
    fn buffer(&self, round: u64) -> usize {
        round as usize & (self.buffers() - 1)
    }

    #[inline]
    fn buffer_len(&self) -> usize {
        self.ranks * self.stride + self.room * (1 + usize::from(self.has_switch))
    }

    #[inline]
    pub(super) fn flag(&self, round: u64, place: usize, flag: Flag) -> usize {
        LINE * (2 + self.buffer(round) * self.ranks + place) + flag as usize
    }

    /// Where the rank at `place` puts what is to be folded.
    #[inline]
    pub(super) fn slot(&self, round: u64, place: usize) -> usize {
        self.buffer(round) * self.buffer_len() + place * self.stride
    }

    /// Where the host's part in a round is made.
    #[inline]
    pub(super) fn up(&self, round: u64) -> usize {
        self.slot(round, self.ranks)
    }

    /// Where the round's result is, which on a lone host is the same place.
    #[inline]
    pub(super) fn down(&self, round: u64) -> usize {
        self.up(round) + self.room * usize::from(self.has_switch)
    }
}

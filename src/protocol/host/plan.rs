//! How one call is cut into rounds, and what it becomes between hosts.
//!
//! There each host is one rank of an *outer* call. Its block is its ranks' blocks end to end, padded
//! to those of the largest host. Different calls give different outer calls, so the switch still
//! finds ranks that disagree.

use std::ops::Range;

use super::layout::Layout;
use crate::protocol::collective::{Call, Collective, WireFormat};
use crate::protocol::reduce::{self, DataType, Op};
use crate::protocol::wire::Rank;

/// How a rank's elements lie in shared memory, and on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Codec {
    Plain,
    /// f32, rounded to this type.
    Half(DataType),
    /// Integers of this type as i64s, so that sums from several hosts give the exact mean of so many.
    Wide(DataType, usize),
}

impl Codec {
    /// The bytes of a tensor that `len` coded bytes stand for.
    #[inline]
    fn plain_len(self, len: usize) -> usize {
        match self {
            Self::Plain => len,
            Self::Half(_) => 2 * len,
            Self::Wide(dtype, _) => len / reduce::wide_size(dtype) * dtype.size(),
        }
    }

    /// Fills `coded` from `tensor`, starting at the coded offset `at`.
    #[inline]
    pub fn encode(self, tensor: &[u8], at: usize, coded: &mut [u8]) {
        let plain = &tensor[self.plain_len(at)..][..self.plain_len(coded.len())];
        match self {
            Self::Plain => coded.copy_from_slice(plain),
            Self::Half(half) => reduce::narrow(half, plain, coded),
            Self::Wide(dtype, _) => reduce::spread(dtype, plain, coded),
        }
    }

    /// Writes `coded` to `tensor`, starting at the coded offset `at`.
    #[inline]
    pub fn decode(self, coded: &[u8], tensor: &mut [u8], at: usize) {
        let plain = &mut tensor[self.plain_len(at)..][..self.plain_len(coded.len())];
        match self {
            Self::Plain => plain.copy_from_slice(coded),
            Self::Half(half) => reduce::widen(half, coded, plain),
            Self::Wide(dtype, count) => reduce::mean_of_spread(dtype, coded, count, plain),
        }
    }
}

/// The part of one rank's block that lies in a round.
pub(super) struct Piece {
    pub rank: Rank,
    /// Where it starts in the block.
    pub start: usize,
    /// Where it lies in the round.
    pub within: Range<usize>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Plan {
    pub call: Call,
    pub codec: Codec,
    /// The coded bytes of one rank's block.
    pub block: usize,
    /// What the rounds cover: all blocks, host by host and padded, for an allgather or a
    /// reduce-scatter, and otherwise one. A round of an all-to-all is that range of every block.
    pub extent: usize,
}

impl Plan {
    #[inline]
    pub fn new(call: Call, layout: &Layout) -> Self {
        let (hosts, tiers) = (layout.hosts().len(), layout.tiers());
        let is_mean = call.op == Op::Avg && call.collective.reduces();
        let (codec, size) = match call.wire {
            WireFormat::Exact if is_mean && hosts > 1 && !call.dtype.is_float() => (
                Codec::Wide(call.dtype, tiers.ranks),
                reduce::wide_size(call.dtype),
            ),
            WireFormat::Exact => (Codec::Plain, call.dtype.size()),
            _ => (Codec::Half(call.wire_type()), 2),
        };
        let block = call.count as usize * size;
        let extent = match call.collective {
            Collective::Allgather | Collective::ReduceScatter => block * hosts * tiers.largest_host,
            _ => block,
        };
        Self {
            call,
            codec,
            block,
            extent,
        }
    }

    /// The round that starts at `start`, when `room` bytes hold one, and where the next starts.
    #[inline]
    pub fn round(&self, start: usize, room: usize, layout: &Layout) -> (Range<usize>, usize) {
        let (hosts, largest) = (layout.hosts(), layout.tiers().largest_host);
        let step = match self.call.collective {
            Collective::AllToAll => (room / (hosts.len() * largest * largest)).max(1),
            _ => room,
        };
        let end = self.extent.min(start + step);
        let is_blocks = self.extent > self.block && end < self.extent;
        let next = match is_blocks.then(|| (end / self.block / largest, end / self.block % largest))
        {
            Some((host, place)) if place >= hosts[host].len() => (host + 1) * largest * self.block,
            _ => end,
        };
        (start..end, next)
    }

    /// The ranks' blocks in `range` of the extent of an allgather or a reduce-scatter.
    pub fn pieces(&self, range: Range<usize>, layout: &Layout) -> impl Iterator<Item = Piece> {
        let (block, largest) = (self.block.max(1), layout.tiers().largest_host);
        (range.start / block..range.end.div_ceil(block)).filter_map(move |index| {
            let (from, to) = (
                range.start.max(index * block),
                range.end.min((index + 1) * block),
            );
            Some(Piece {
                rank: *layout.hosts()[index / largest].get(index % largest)?,
                start: from - index * block,
                within: from - range.start..to - range.start,
            })
        })
    }

    /// The type, operation and divisor with which a host folds its ranks.
    #[inline]
    pub fn folding(&self, layout: &Layout) -> (DataType, Op, f64) {
        let (dtype, tiers) = (self.call.wire_type(), layout.tiers());
        match (self.codec, self.call.op) {
            (Codec::Wide(..), _) => (DataType::I64, Op::Sum, 1.0),
            (_, Op::Avg) if layout.hosts().len() > 1 => (dtype, Op::Avg, tiers.host_divisor(dtype)),
            (_, op) => (dtype, op, tiers.ranks as f64),
        }
    }

    /// The call between hosts. Its root field is the root's host, plus the number of hosts times a
    /// tag for what the rest does not show: the root's place, and the type of an integer average.
    pub fn outer(&self, layout: &Layout) -> Call {
        let (hosts, largest) = (layout.hosts().len(), layout.tiers().largest_host);
        let (host, place) = layout.place(self.call.root);
        let (mut outer, mut tag) = (self.call, place);
        if let Codec::Wide(dtype, _) = self.codec {
            (outer.dtype, outer.op, outer.count) = (DataType::I64, Op::Sum, self.block as u64 / 8);
            tag += largest * (1 + dtype as usize);
        }
        outer.count = outer
            .count
            .saturating_mul(blocks_in_one(self.call.collective, largest));
        outer.root = (host + hosts * (tag % ((1 << Rank::BITS) / hosts))) as Rank;
        outer
    }
}

/// The call that gave the call `outer`.
pub(super) fn inner(outer: Call, layout: &Layout) -> Call {
    let (hosts, largest) = (layout.hosts(), layout.tiers().largest_host);
    let (tag, ranks) = (
        usize::from(outer.root) / hosts.len(),
        &hosts[usize::from(outer.root) % hosts.len()],
    );
    let mut call = Call {
        root: *ranks.get(tag % largest).unwrap_or(&ranks[0]),
        count: outer.count / blocks_in_one(outer.collective, largest),
        ..outer
    };
    if let Some(&dtype) = (tag / largest)
        .checked_sub(1)
        .and_then(|code| DataType::ALL.get(code))
    {
        let count = call.count * 8 / reduce::wide_size(dtype) as u64;
        (call.dtype, call.op, call.count) = (dtype, Op::Avg, count);
    }
    call
}

/// How many ranks' blocks one host's block holds.
fn blocks_in_one(collective: Collective, largest: usize) -> u64 {
    match collective {
        Collective::Allgather | Collective::ReduceScatter => largest as u64,
        Collective::AllToAll => (largest * largest) as u64,
        _ => 1,
    }
}

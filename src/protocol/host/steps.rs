//! What a rank copies and folds in each step of a round. [`HostTier`](super::HostTier) says when.

use std::ops::Range;

use super::board::{Board, Shape};
use super::layout::Layout;
use super::plan::{Codec, Piece, Plan};
use crate::protocol::collective::Collective;
use crate::protocol::reduce;
use crate::protocol::wire::Rank;
use crate::protocol::worker::Buffers;

/// Up to this many bytes, one wait fewer is worth each rank's folding everything, for up to 16 ranks.
const SHORT: usize = 4 << 10;

/// The bytes that are folded at a time, and stay in the nearest cache.
const BLOCK: usize = 4096;

/// A part of a call.
#[derive(Clone, Debug)]
pub(super) struct Round {
    /// It counts the group's rounds.
    pub number: u64,
    /// The number of its call.
    pub call: u64,
    pub plan: Plan,
    pub range: Range<usize>,
    pub is_last: bool,
}

/// One rank, and what it shares.
#[derive(Debug)]
pub(super) struct Seat<B> {
    pub board: B,
    pub shape: Shape,
    pub layout: Layout,
    pub rank: Rank,
    pub host: usize,
    pub place: usize,
}

impl<B: Board> Seat<B> {
    /// The ranks of this host.
    #[inline]
    pub fn neighbours(&self) -> &[Rank] {
        &self.layout.hosts()[self.host]
    }

    /// Whether the round is folded slice by slice, each rank doing one.
    #[inline]
    pub fn is_sliced(&self, round: &Round) -> bool {
        let is_short = self.layout.hosts().len() == 1
            && round.range.len() * self.neighbours().len().max(16) <= 16 * SHORT
            && round.plan.codec == Codec::Plain;
        round.plan.call.collective.reduces() && !is_short
    }

    /// What the rank at `place` folds.
    #[inline]
    fn slice(&self, round: &Round, place: usize) -> Range<usize> {
        let len = round.range.len();
        let each = len.div_ceil(self.neighbours().len()).next_multiple_of(64);
        len.min(place * each)..len.min((place + 1) * each)
    }

    /// Where the rank at `from` puts what the one at `to` folds. One part of each slice goes where
    /// its result will: a cache line that goes to and fro costs half as much as two that go one way.
    #[inline]
    fn area(&self, round: &Round, from: usize, to: usize) -> usize {
        let is_next = from == to + 1 || from == 0 && to + 1 == self.neighbours().len();
        match is_next && lies_as_it_is(&round.plan) {
            true => self.shape.up(round.number),
            false => self.shape.slot(round.number, from),
        }
    }

    /// Whether this rank's slice is part of its result as soon as it is folded.
    #[inline]
    fn keeps_its_slice(&self, Round { plan, .. }: &Round) -> bool {
        let is_wanted =
            plan.call.collective == Collective::Allreduce || plan.call.root == self.rank;
        self.layout.hosts().len() == 1 && lies_as_it_is(plan) && is_wanted
    }

    /// The part of this rank's block that lies in a round of an allgather or a reduce-scatter.
    fn own_piece(&self, Round { plan, range, .. }: &Round) -> Option<Piece> {
        (plan.pieces(range.clone(), &self.layout)).find(|piece| piece.rank == self.rank)
    }

    /// Where an all-to-all has the piece from one place to another, in the block of `host`.
    fn cell(&self, round: &Round, host: usize, from: usize, to: usize) -> usize {
        let largest = self.layout.tiers().largest_host;
        ((host * largest + from) * largest + to) * round.range.len()
    }

    /// Puts this rank's part in.
    #[inline]
    pub fn stage(&mut self, round: &Round, input: &[u8]) {
        let Round {
            number,
            plan,
            range,
            ..
        } = round;
        let (slot, up) = (self.shape.slot(*number, self.place), self.shape.up(*number));
        let (whole, codec, place) = (0..range.len(), plan.codec, self.place);
        match plan.call.collective {
            // Its own slice is folded from where it lies.
            _ if self.is_sliced(round) && lies_as_it_is(plan) => {
                for to in (0..self.neighbours().len()).filter(|&to| to != place) {
                    let (part, area) = (self.slice(round, to), self.area(round, place, to));
                    let at = range.start + part.start;
                    codec.encode(input, at, write(&mut self.board, area, part));
                }
            }
            Collective::Allreduce | Collective::Reduce => {
                codec.encode(input, range.start, write(&mut self.board, slot, whole));
            }
            Collective::ReduceScatter => {
                for piece in plan.pieces(range.clone(), &self.layout) {
                    let at = usize::from(piece.rank) * plan.block + piece.start;
                    codec.encode(input, at, write(&mut self.board, slot, piece.within));
                }
            }
            Collective::Broadcast if plan.call.root == self.rank => {
                codec.encode(input, range.start, write(&mut self.board, up, whole));
            }
            Collective::Allgather => {
                if let Some(piece) = self.own_piece(round) {
                    codec.encode(input, piece.start, write(&mut self.board, up, piece.within));
                }
            }
            Collective::AllToAll => {
                for rank in
                    (0..self.layout.tiers().ranks).filter(|&rank| rank != usize::from(self.rank))
                {
                    let (host, place) = self.layout.place(rank as Rank);
                    let cell = up + self.cell(round, host, self.place, place);
                    let piece = write(&mut self.board, cell, whole.clone());
                    codec.encode(input, rank * plan.block + range.start, piece);
                }
            }
            Collective::Broadcast | Collective::Barrier => {}
        }
    }

    /// Folds this rank's slice of what all have put in.
    pub fn fold(&mut self, round: &Round, buffers: Buffers<'_>) {
        let (slice, up) = (self.slice(round, self.place), self.shape.up(round.number));
        let (input, output) = buffers.into_parts();
        let (dtype, op, divisor) = round.plan.folding(&self.layout);
        let (is_plain, keeps) = (lies_as_it_is(&round.plan), self.keeps_its_slice(round));
        let mut block = [0; BLOCK];
        for start in slice.clone().step_by(BLOCK) {
            let part = start..slice.end.min(start + BLOCK);
            let (own, block) = (shift(&part, round.range.start), &mut block[..part.len()]);
            let parts = (0..self.neighbours().len()).map(|from| match from == self.place {
                true if is_plain => &input.unwrap_or(output)[own.clone()],
                _ => read(
                    &self.board,
                    self.area(round, from, self.place),
                    part.clone(),
                ),
            });
            reduce::reduce_over(dtype, op, divisor, parts, block);
            write(&mut self.board, up, part).copy_from_slice(block);
            if keeps {
                output[own].copy_from_slice(block);
            }
        }
    }

    /// Takes this rank's result out.
    #[inline]
    pub fn take(&mut self, round: &Round, buffers: Buffers<'_>) {
        let Round {
            number,
            plan,
            range,
            ..
        } = round;
        let (down, whole, codec) = (self.shape.down(*number), 0..range.len(), plan.codec);
        let (input, output) = buffers.into_parts();
        let is_root = plan.call.root == self.rank;
        match plan.call.collective {
            Collective::Barrier => {}
            Collective::Reduce if !is_root => {}
            Collective::Broadcast if is_root => {
                input.inspect(|input| output[range.clone()].copy_from_slice(&input[range.clone()]));
            }
            collective if collective.reduces() && !self.is_sliced(round) => {
                let (part, at) = match collective {
                    Collective::ReduceScatter => (self.own_piece(round))
                        .map_or((0..0, 0), |piece| (piece.within, piece.start)),
                    _ => (whole, range.start),
                };
                let slots = (0..self.neighbours().len()).map(|from| self.shape.slot(*number, from));
                let parts = slots.map(|slot| read(&self.board, slot, part.clone()));
                let (dtype, op, divisor) = plan.folding(&self.layout);
                reduce::reduce_over(dtype, op, divisor, parts, &mut output[at..][..part.len()]);
            }
            Collective::Allreduce | Collective::Reduce if self.keeps_its_slice(round) => {
                let own = self.slice(round, self.place);
                for part in [0..own.start, own.end..whole.end] {
                    let at = range.start + part.start;
                    codec.decode(read(&self.board, down, part), output, at);
                }
            }
            Collective::Allreduce | Collective::Reduce | Collective::Broadcast => {
                codec.decode(read(&self.board, down, whole), output, range.start);
            }
            Collective::Allgather => {
                for piece in plan.pieces(range.clone(), &self.layout) {
                    let at = usize::from(piece.rank) * plan.block + piece.start;
                    codec.decode(read(&self.board, down, piece.within), output, at);
                }
            }
            Collective::ReduceScatter => {
                if let Some(piece) = self.own_piece(round) {
                    codec.decode(read(&self.board, down, piece.within), output, piece.start);
                }
            }
            Collective::AllToAll => {
                for rank in 0..self.layout.tiers().ranks {
                    let (host, place) = self.layout.place(rank as Rank);
                    let at = rank * plan.block + range.start;
                    let cell = down + self.cell(round, host, place, self.place);
                    let piece = match input.filter(|_| rank == usize::from(self.rank)) {
                        Some(input) => &input[at..][whole.clone()],
                        None => read(&self.board, cell, whole.clone()),
                    };
                    codec.decode(piece, output, at);
                }
            }
        }
    }

    /// What goes to the switch in a round, and where its answers go.
    pub fn window(&mut self, round: &Round) -> Buffers<'_> {
        let len = match round.plan.call.collective {
            Collective::AllToAll => self.cell(round, self.layout.hosts().len(), 0, 0),
            _ => round.range.len(),
        };
        let (up, down) = (self.shape.up(round.number), self.shape.down(round.number));
        self.board.note(&(up..up + len), false);
        self.board.note(&(down..down + len), true);
        let (before, after) = self.board.bytes_mut().split_at_mut(down);
        Buffers::Apart(&before[up..][..len], &mut after[..len])
    }
}

/// Whether a round of a reduction is one run of the tensor's own bytes.
#[inline]
fn lies_as_it_is(plan: &Plan) -> bool {
    plan.codec == Codec::Plain && plan.call.collective != Collective::ReduceScatter
}

#[inline]
fn shift(range: &Range<usize>, by: usize) -> Range<usize> {
    range.start + by..range.end + by
}

#[inline]
fn read(board: &impl Board, start: usize, part: Range<usize>) -> &[u8] {
    board.note(&shift(&part, start), false);
    &board.bytes()[shift(&part, start)]
}

#[inline]
fn write(board: &mut impl Board, start: usize, part: Range<usize>) -> &mut [u8] {
    board.note(&shift(&part, start), true);
    &mut board.bytes_mut()[shift(&part, start)]
}

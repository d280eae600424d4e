//! The host tier: ranks that share memory fold through it, and their host is one rank of the switch's.
//!
//! A call goes in rounds that stay in the cache, several at a time. In each, every rank
//!
//! 1. *stages*: copies its part in, and says which call it is in;
//! 2. *folds*, once all have staged: checks that they agree, and reduces one slice;
//! 3. *takes*, once all have folded and the host's leader has had the switch's answer: copies out.
//!
//! No step waits. Each is published by a flag that only its rank writes.

mod board;
mod layout;
mod plan;
mod reference;
mod steps;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use zerocopy::transmute;

use self::board::{ASLEEP, Flag, RETURNED};
pub use self::board::{Board, Shape};
pub use self::layout::Layout;
use self::plan::Plan;
pub use self::reference::reduced;
use self::steps::{Round, Seat};
use crate::protocol::collective::{Call, Chunk, Collective, Disagreement};
use crate::protocol::wire::Rank;
use crate::protocol::worker::{Tensor, Tensors};

/// One rank's side of its host's tier.
///
/// [`begin`](Self::begin) any number of calls, and [`turn`](Self::turn) until none is
/// [`oldest`](Self::oldest). Between hosts, one rank of each is its leader: it hands what is
/// [`outbound`](Self::outbound) to its workers, with the tier as their [`Tensors`], and says what has
/// [`returned`](Self::returned).
#[derive(Debug)]
pub struct HostTier<B> {
    seat: Seat<B>,
    /// The calls that have rounds still to be staged, with their numbers and where the next starts.
    calls: VecDeque<(u64, Plan, usize)>,
    /// The rounds that are staged and not taken.
    rounds: VecDeque<Round>,
    /// How many rounds have been through each step.
    staged: u64,
    folded: u64,
    sent: u64,
    returned: u64,
}

impl<B: Board> HostTier<B> {
    /// The tier of `rank`, on a `board` of this `shape`.
    pub fn new(board: B, shape: Shape, layout: Layout, rank: Rank) -> Self {
        let (host, place) = layout.place(rank);
        Self {
            seat: Seat {
                board,
                shape,
                layout,
                rank,
                host,
                place,
            },
            calls: VecDeque::new(),
            rounds: VecDeque::new(),
            staged: 0,
            folded: 0,
            sent: 0,
            returned: 0,
        }
    }

    /// Which ranks share a host.
    pub fn layout(&self) -> &Layout {
        &self.seat.layout
    }

    /// Its board.
    pub fn board(&mut self) -> &mut B {
        &mut self.seat.board
    }

    /// What `call` is between hosts.
    pub fn outer(&self, call: Call) -> Call {
        Plan::new(call, self.layout()).outer(self.layout())
    }

    /// A disagreement between hosts, in the ranks' own terms.
    pub fn translate(&self, Disagreement(sides): Disagreement) -> Disagreement {
        let (layout, hosts) = (self.layout(), self.layout().hosts());
        let lowest = |host: Rank| hosts.get(usize::from(host)).map_or(host, |ranks| ranks[0]);
        Disagreement(sides.map(|(host, outer)| (lowest(host), plan::inner(outer, layout))))
    }

    /// Queues a valid call, whose tensor has this `number`.
    #[inline]
    pub fn begin(&mut self, number: u64, call: Call) {
        self.calls
            .push_back((number, Plan::new(call, self.layout()), 0));
    }

    /// The number of the oldest call that has not ended.
    #[inline]
    pub fn oldest(&self) -> Option<u64> {
        (self.rounds.front().map(|round| round.call)).or(self.calls.front().map(|call| call.0))
    }

    /// Takes each step that can be taken, once, and says whether there was any.
    #[inline]
    pub fn turn(&mut self, tensors: &mut impl Tensors) -> Result<bool, Disagreement> {
        let mut any = false;
        if self.may_stage() {
            self.stage(tensors);
            any = true;
        }
        if self.may_fold() {
            self.fold(tensors)?;
            any = true;
        }
        if self.may_take() {
            let round = self.rounds.pop_front().expect("it may be taken");
            self.seat
                .take(&round, tensors.get(round.call).into_buffers());
            any = true;
        }
        Ok(any)
    }

    /// For the leader, the next round that is ready for the switch: its number, its outer call, and
    /// its range of that.
    #[inline]
    pub fn outbound(&mut self) -> Option<(u64, Call, Range<u64>)> {
        let round = self.is_made(self.sent).then(|| self.round(self.sent))?;
        let largest = self.layout().tiers().largest_host as u64;
        let scale = match round.plan.call.collective {
            Collective::AllToAll => largest * largest,
            _ => 1,
        };
        let range = round.range.start as u64 * scale..round.range.end as u64 * scale;
        let outbound = (round.number, round.plan.outer(self.layout()), range);
        self.sent += 1;
        Some(outbound)
    }

    /// For the leader: every round that was outbound has had its answers, but from `oldest` on.
    #[inline]
    pub fn returned(&mut self, oldest: Option<u64>) {
        let returned = oldest.unwrap_or(self.sent);
        if returned > self.returned {
            self.returned = returned;
            self.seat.board.store(RETURNED, returned, Release);
            self.wake_if(|_| true);
        }
    }

    /// Asks to be rung at the next step that another rank takes. Says whether to sleep until then,
    /// which is so unless there is work already.
    pub fn may_sleep(&self, is_leader: bool) -> bool {
        self.seat.board.store(ASLEEP, 1, Relaxed);
        self.seat.board.fence();
        !(self.may_stage()
            || self.may_fold()
            || self.may_take()
            || is_leader && self.is_made(self.sent))
    }

    /// The call that has waited longest, and the ranks of this host that it waits for.
    pub fn awaited(&self) -> Option<(Call, Vec<Rank>)> {
        let round = self.rounds.front()?;
        let flag = match round.number < self.folded && self.seat.is_sliced(round) {
            true => Flag::Folded,
            false => Flag::Staged,
        };
        let ranks = self.seat.neighbours().iter().enumerate();
        let late = ranks.filter(|&(place, _)| !self.has(round.number, place, flag));
        Some((round.plan.call, late.map(|(_, &rank)| rank).collect()))
    }

    #[inline]
    fn round(&self, number: u64) -> &Round {
        &self.rounds[self.rounds.len() - (self.staged - number) as usize]
    }

    #[inline]
    fn has(&self, round: u64, place: usize, flag: Flag) -> bool {
        self.seat
            .board
            .load(self.seat.shape.flag(round, place, flag), Acquire)
            == round + 1
    }

    #[inline]
    fn all_have(&self, round: u64, flag: Flag) -> bool {
        let mut others =
            (0..self.seat.neighbours().len()).filter(|&place| place != self.seat.place);
        others.all(|place| self.has(round, place, flag))
    }

    #[inline]
    fn may_stage(&self) -> bool {
        !self.calls.is_empty() && (self.rounds.len() as u64) < self.seat.shape.ahead
    }

    #[inline]
    fn may_fold(&self) -> bool {
        self.folded < self.staged && self.all_have(self.folded, Flag::Staged)
    }

    /// Whether the host's part in a round that has not been taken is complete.
    #[inline]
    fn is_made(&self, number: u64) -> bool {
        number < self.folded
            && (!self.seat.is_sliced(self.round(number)) || self.all_have(number, Flag::Folded))
    }

    #[inline]
    fn may_take(&self) -> bool {
        self.rounds
            .front()
            .is_some_and(|round| match self.layout().hosts().len() {
                1 => self.is_made(round.number),
                _ => {
                    round.number < self.folded
                        && round.number < self.seat.board.load(RETURNED, Acquire)
                }
            })
    }

    #[inline]
    fn stage(&mut self, tensors: &mut impl Tensors) {
        let (call, plan, start) = self.calls.front_mut().expect("it may be staged");
        let range;
        (range, *start) = plan.round(*start, self.seat.shape.round, &self.seat.layout);
        let round = Round {
            number: self.staged,
            call: *call,
            plan: *plan,
            range,
            is_last: *start >= plan.extent,
        };
        self.calls.pop_front_if(|_| round.is_last);
        self.seat.stage(&round, tensors.get(round.call).input());
        for (flag, half) in [Flag::Call0, Flag::Call1]
            .into_iter()
            .zip(words(round.plan.call))
        {
            let word = self.seat.shape.flag(round.number, self.seat.place, flag);
            self.seat.board.store(word, half, Relaxed);
        }
        self.publish(round.number, Flag::Staged);
        self.rounds.push_back(round);
        self.staged += 1;
    }

    #[inline]
    fn fold(&mut self, tensors: &mut impl Tensors) -> Result<(), Disagreement> {
        let round = &self.rounds[self.rounds.len() - (self.staged - self.folded) as usize];
        let (seat, own) = (&mut self.seat, words(round.plan.call));
        for (place, &rank) in seat.neighbours().iter().enumerate() {
            let half = |flag| {
                seat.board
                    .load(seat.shape.flag(round.number, place, flag), Relaxed)
            };
            let theirs = [half(Flag::Call0), half(Flag::Call1)];
            if theirs != own {
                let theirs =
                    Chunk::decode(&transmute!(theirs)).map_or(Call::REFUSED, |chunk| chunk.call);
                let mut sides = [(seat.rank, round.plan.call), (rank, theirs)];
                sides.sort_by_key(|&(rank, _)| rank);
                return Err(Disagreement(sides));
            }
        }
        if seat.is_sliced(round) {
            seat.fold(round, tensors.get(round.call).into_buffers());
            self.publish(self.folded, Flag::Folded);
        }
        self.folded += 1;
        Ok(())
    }

    #[inline]
    fn publish(&self, round: u64, flag: Flag) {
        let word = self.seat.shape.flag(round, self.seat.place, flag);
        self.seat.board.store(word, round + 1, Release);
        // Only the last rank to take a step frees the others.
        self.wake_if(|tier| tier.all_have(round, flag));
    }

    /// With the fence in [`may_sleep`](Self::may_sleep), either the sleeper sees what was published,
    /// or this sees the sleeper.
    #[inline]
    fn wake_if(&self, is_worth_it: impl FnOnce(&Self) -> bool) {
        let board = &self.seat.board;
        board.fence();
        if board.load(ASLEEP, Relaxed) != 0 && is_worth_it(self) {
            board.store(ASLEEP, 0, Relaxed);
            board.ring();
        }
    }
}

/// The leader's workers carry rounds, by their numbers.
impl<B: Board> Tensors for HostTier<B> {
    #[inline]
    fn get(&mut self, number: u64) -> Tensor<'_> {
        let round = &self.rounds[self.rounds.len() - (self.staged - number) as usize];
        let (layout, host) = (&self.seat.layout, self.seat.host as Rank);
        let (outer, hosts, largest) = (
            round.plan.outer(layout),
            layout.hosts().len(),
            layout.tiers().largest_host,
        );
        let origin = match outer.collective {
            Collective::AllToAll => round.range.start * largest * largest,
            _ => round.range.start,
        };
        Tensor::window(outer, (host, hosts), origin, self.seat.window(round))
    }
}

#[inline]
fn words(call: Call) -> [u64; 2] {
    transmute!(
        Chunk {
            call,
            offset: 0,
            span: 0
        }
        .descriptor()
    )
}

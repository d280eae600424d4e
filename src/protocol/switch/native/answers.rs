//! A collective as a function from a slot's requests to its answers, which are kept for resends.

use std::fmt::Debug;
use std::hash::{Hash, Hasher};
use std::ops::{DerefMut, Range};

use crate::protocol::collective::{Chunk, Collective, Tiers};
use crate::protocol::reduce;
use crate::protocol::wire::native::{self, HEADER_LEN, Header, OVERHEAD};
use crate::protocol::wire::{Hashed, Rank};

/// Memory that stays in place for as long as a job holds it.
pub type Pages = Box<dyn Bytes>;

/// What [`Pages`] are made of.
pub trait Bytes: DerefMut<Target = [u8]> + Debug + Send {}

impl Hash for dyn Bytes {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self[..].hash(state);
    }
}

impl<T: DerefMut<Target = [u8]> + Debug + Send> Bytes for T {}

/// What a slot's latest round gave.
#[derive(Clone, Debug, Hash)]
struct Answer {
    chunk: Option<Chunk>,
    serial: u16,
    /// The message for ranks that get no data.
    empty: [u8; OVERHEAD],
    /// The messages that are for one rank each, end to end.
    own: Vec<u8>,
}

/// The latest answers of every slot of a job, sealed and ready to send.
#[derive(Debug, Hash)]
pub(super) struct Answers {
    workers: usize,
    tiers: Option<Tiers>,
    stride: usize,
    /// For each slot, the message that ranks share. Full ones lie end to end, as on the wire.
    shared: Pages,
    slots: Vec<Answer>,
}

impl Answers {
    pub fn new(
        workers: usize,
        tiers: Option<Tiers>,
        slots: usize,
        body_size: usize,
        shared: Pages,
    ) -> Self {
        let answer = Answer {
            chunk: None,
            serial: 0,
            empty: [0; OVERHEAD],
            own: Vec::new(),
        };
        let stride = body_size + OVERHEAD;
        Self {
            workers,
            tiers,
            stride,
            shared,
            slots: vec![answer; slots],
        }
    }

    /// Makes the answers to `requests`, which are the bodies of all ranks in rank order.
    #[inline]
    pub fn compute<'a>(
        &mut self,
        slot: usize,
        (header, chunk): (&Header, &Chunk),
        requests: impl ExactSizeIterator<Item = &'a [u8]> + Clone,
    ) {
        let (workers, call) = (self.workers, &chunk.call);
        let answer = &mut self.slots[slot];
        answer.chunk = Some(*chunk);
        answer.serial = header.rank.get();
        if call.collective != Collective::Allreduce || chunk.span == 0 {
            native::seal(header, &mut answer.empty);
        }

        if call.collective == Collective::AllToAll {
            let len = OVERHEAD + chunk.span * (workers - 1);
            answer.own.resize(workers * len, 0);
            transpose(chunk.span, requests, &mut answer.own, len);
            for message in answer.own.chunks_exact_mut(len) {
                native::seal(header, message);
            }
            return;
        }

        let shared = &mut self.shared[slot * self.stride..][..chunk.span + OVERHEAD];
        let body = &mut shared[HEADER_LEN..][..chunk.span];
        if call.collective.reduces() {
            let dtype = call.wire_type();
            let divisor = self
                .tiers
                .map_or(workers as f64, |tiers| tiers.divisor(dtype));
            reduce::reduce_over(dtype, call.op, divisor, requests, body);
        } else {
            requests.fold(0, |at, request| {
                body[at..][..request.len()].copy_from_slice(request);
                at + request.len()
            });
        }

        let owners = owners(chunk);
        if call.collective == Collective::ReduceScatter && owners.len() > 1 {
            answer.own.resize(chunk.span + owners.len() * OVERHEAD, 0);
            for rank in owners {
                let message = &mut answer.own[scattered(chunk, rank)];
                let share = &body[chunk.share(rank)];
                message[HEADER_LEN..][..share.len()].copy_from_slice(share);
                native::seal(header, message);
            }
        } else {
            native::seal(header, shared);
        }
    }

    /// The latest answer of `slot` to `rank`.
    #[inline]
    pub fn message(&self, slot: usize, rank: Rank) -> Hashed<'_> {
        let answer = &self.slots[slot];
        let chunk = answer
            .chunk
            .as_ref()
            .expect("the slot has completed a round");
        let len = chunk.answer_len(rank, self.workers);
        native::sealed(if len == 0 {
            &answer.empty
        } else if chunk.call.collective == Collective::AllToAll {
            &answer.own[usize::from(rank) * (len + OVERHEAD)..][..len + OVERHEAD]
        } else if len < chunk.span {
            &answer.own[scattered(chunk, rank)]
        } else {
            &self.shared[slot * self.stride..][..len + OVERHEAD]
        })
    }

    pub fn shared(&self) -> (&[u8], usize) {
        (&self.shared, self.stride)
    }

    /// The serial of the latest answer of `slot`.
    pub fn serial(&self, slot: usize) -> u16 {
        self.slots[slot].serial
    }
}

/// The ranks whose blocks a chunk of a reduce-scatter lies in.
#[inline]
fn owners(chunk: &Chunk) -> Range<Rank> {
    let block = chunk.call.block_len();
    if chunk.call.collective != Collective::ReduceScatter || block == 0 {
        return 0..0;
    }
    (chunk.offset / block) as Rank..(chunk.offset + chunk.span as u64).div_ceil(block) as Rank
}

/// Where `rank`'s message lies, among those of a reduce-scatter chunk with several owners.
fn scattered(chunk: &Chunk, rank: Rank) -> Range<usize> {
    let share = chunk.share(rank);
    let before = usize::from(rank - owners(chunk).start) * OVERHEAD;
    before + share.start..before + share.end + OVERHEAD
}

/// Moves the piece that rank s has for rank r into r's message. Neither has a piece for itself.
fn transpose<'a>(
    span: usize,
    requests: impl Iterator<Item = &'a [u8]>,
    messages: &mut [u8],
    message_len: usize,
) {
    for (sender, request) in requests.enumerate() {
        for (index, piece) in request.chunks_exact(span.max(1)).enumerate() {
            let receiver = index + usize::from(index >= sender);
            let place = sender - usize::from(sender > receiver);
            let at = receiver * message_len + HEADER_LEN + place * span;
            messages[at..][..span].copy_from_slice(piece);
        }
    }
}

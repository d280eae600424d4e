//! Tries the data path before a job starts: how large a message passes, whether this worker is
//! where it says it is, and whether super-frames survive.

use std::time::Duration;

use super::Identity;
use crate::protocol::wire::Hashed;
use crate::protocol::wire::native::{
    BURST_END, Header, Kind, MAX_MESSAGE, Message, OVERHEAD, Outgoing, Uint,
};

/// A large packet does not pass if this many small ones that were sent behind it have come back.
const WITNESSES: u32 = 6;
/// The size of the hello behind a burst, which no earlier one has.
const WITNESS_SIZE: usize = OVERHEAD + 4;
const FIRST_WAIT: Duration = Duration::from_millis(10);
const LONGEST_WAIT: Duration = Duration::from_millis(200);

/// What a path between a worker and the switch carries, both ways.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathProperties {
    /// The longest message.
    pub message_size: usize,
    /// Whether messages may share super-frames.
    pub batches: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Size,
    Confirm,
    Burst,
    Done { batches: bool },
}

/// Call [`transmit`](Self::transmit), wait for a message or the [`deadline`](Self::deadline), and
/// [`receive`](Self::receive) what came, until there is an [`outcome`](Self::outcome).
#[derive(Clone, Debug)]
pub struct Handshake {
    identity: Identity,
    sizes: Vec<usize>,
    phase: Phase,
    /// The largest message that came back, and its cookie.
    best: usize,
    cookie: u64,
    witnesses: u32,
    tries: u32,
    due: Duration,
}

impl Handshake {
    /// A handshake that tries messages of `sizes`, which fall and are all valid message sizes.
    pub fn new(identity: Identity, sizes: Vec<usize>) -> Self {
        Self {
            identity,
            sizes,
            phase: Phase::Size,
            best: 0,
            cookie: 0,
            witnesses: 0,
            tries: 0,
            due: Duration::ZERO,
        }
    }

    /// What the path carries, once that is known.
    pub fn outcome(&self) -> Option<PathProperties> {
        let Phase::Done { batches } = self.phase else {
            return None;
        };
        Some(PathProperties {
            message_size: self.best,
            batches,
        })
    }

    /// Whether anything has come from the switch.
    pub fn has_heard(&self) -> bool {
        self.best > 0
    }

    /// When to call [`transmit`](Self::transmit) again.
    pub fn deadline(&self) -> Duration {
        self.due
    }

    /// Gives `send` what is due. Messages in one call must share a super-frame if they can.
    pub fn transmit(&mut self, now: Duration, mut send: impl FnMut(&[Outgoing<'_>])) {
        static ZEROS: [u8; MAX_MESSAGE] = [0; MAX_MESSAGE];
        if now < self.due {
            return;
        }
        let Identity { key, rank, .. } = self.identity;
        let hello = |size: usize, index: u64| {
            let mut header = Header::new(Kind::Hello, key, rank, 0);
            header.descriptor.offset = Uint::new(index);
            Outgoing::new(header, &ZEROS[..size - OVERHEAD])
        };
        match self.phase {
            Phase::Size => {
                let count = if self.tries == 0 { 1 } else { self.sizes.len() };
                self.sizes[..count]
                    .iter()
                    .for_each(|&size| send(&[hello(size, 0)]));
            }
            Phase::Confirm => {
                let header = Header::new(Kind::Confirm, key, rank, self.cookie);
                send(&[Outgoing::new(header, &[])]);
                if self.tries > 0 {
                    // The cookie is for one last hop, which may have changed.
                    send(&[hello(OVERHEAD, 0)]);
                }
            }
            Phase::Burst => {
                send(&[0, 1, BURST_END].map(|index| hello(self.best, index)));
                send(&[hello(WITNESS_SIZE, 0)]);
            }
            Phase::Done { .. } => {}
        }
        self.due = now + (FIRST_WAIT * (1 + self.tries)).min(LONGEST_WAIT);
        self.tries += 1;
    }

    /// Takes a message from the switch.
    pub fn receive(&mut self, message: Hashed<'_>) {
        let Ok(Message { kind, header, body }) = Message::parse(message) else {
            return;
        };
        if header.key() != self.identity.key || header.rank != self.identity.rank {
            return;
        }
        let size = OVERHEAD + body.len();
        match (self.phase, kind) {
            (Phase::Size, Kind::Challenge) if size >= self.best && self.sizes.contains(&size) => {
                self.witnesses = if size > self.best {
                    1
                } else {
                    self.witnesses + 1
                };
                (self.best, self.cookie) = (size, header.sequence.get());
                if size == self.sizes[0] || self.witnesses == WITNESSES {
                    self.enter(Phase::Confirm);
                }
            }
            (Phase::Confirm, Kind::Challenge) => self.cookie = header.sequence.get(),
            (Phase::Confirm, Kind::Welcome) => self.enter(Phase::Burst),
            (Phase::Burst, Kind::Challenge) if header.descriptor.offset.get() == BURST_END => {
                self.enter(Phase::Done { batches: true });
            }
            (Phase::Burst, Kind::Challenge) if size == WITNESS_SIZE => {
                self.witnesses += 1;
                if self.witnesses == WITNESSES {
                    self.enter(Phase::Done { batches: false });
                }
            }
            _ => {}
        }
    }

    fn enter(&mut self, phase: Phase) {
        (self.phase, self.witnesses, self.tries, self.due) = (phase, 0, 0, Duration::ZERO);
    }
}

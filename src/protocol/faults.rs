//! Faults on demand: seeded loss, duplication, reordering, delay and corruption of plain packets.
//!
//! The live switch wraps its ports in an [`Injector`], and the simulated rack's network is one.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The longest that a reordered packet or a second copy is held back, and so how many others pass it.
const REORDER_SPREAD: Duration = Duration::from_millis(2);
/// The most bytes held back. Like a full queue, an injector drops what comes beyond them.
const MAX_HELD: usize = 256 << 20;
/// About what holding a packet takes, beyond its bytes.
const ENTRY_SIZE: usize = 128;

/// What happens to packets. The probabilities are from 0 to 1, for each packet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Faults {
    /// It is dropped.
    pub loss: f64,
    /// A second copy follows within 2 ms.
    pub duplicate: f64,
    /// It is held back for up to 2 ms.
    pub reorder: f64,
    /// One of its bits is flipped.
    pub corrupt: f64,
    /// Every packet is held back this long.
    pub delay: Duration,
}

impl Faults {
    /// Loss alone.
    pub fn loss(loss: f64) -> Self {
        Self {
            loss,
            ..Self::default()
        }
    }
}

/// Damages packets, and holds each with its `T` until it is due.
#[derive(Clone, Debug)]
pub struct Injector<T> {
    rng: fastrand::Rng,
    held: BTreeMap<(Duration, u64), (T, Vec<u8>)>,
    held_bytes: usize,
    count: u64,
}

impl<T: Clone> Injector<T> {
    /// An injector whose choices follow from `seed`.
    pub fn new(seed: u64) -> Self {
        Self {
            rng: fastrand::Rng::with_seed(seed),
            held: BTreeMap::new(),
            held_bytes: 0,
            count: 0,
        }
    }

    /// Makes its further choices follow from `seed`.
    pub fn reseed(&mut self, seed: u64) {
        self.rng.seed(seed);
    }

    /// Takes a packet that would otherwise arrive `at` this time.
    pub fn push(&mut self, at: Duration, faults: &Faults, tag: T, bytes: &[u8]) {
        if self.happens(faults.loss) || self.held_bytes > MAX_HELD {
            return;
        }
        for copy in 0..=u32::from(self.happens(faults.duplicate)) {
            let mut bytes = bytes.to_vec();
            if self.happens(faults.corrupt) && !bytes.is_empty() {
                let bit = self.rng.usize(..8 * bytes.len());
                bytes[bit / 8] ^= 1 << (bit % 8);
            }
            let mut due = at + faults.delay;
            if copy > 0 || self.happens(faults.reorder) {
                due += REORDER_SPREAD.mul_f64(self.rng.f64());
            }
            self.count += 1;
            self.held_bytes += ENTRY_SIZE + bytes.len();
            self.held.insert((due, self.count), (tag.clone(), bytes));
        }
    }

    fn happens(&mut self, probability: f64) -> bool {
        probability > 0.0 && self.rng.f64() < probability
    }

    /// When the next packet is due.
    pub fn deadline(&self) -> Option<Duration> {
        self.held.first_key_value().map(|(&(due, _), _)| due)
    }

    /// A packet that is due.
    pub fn pop(&mut self, now: Duration) -> Option<(T, Vec<u8>)> {
        let entry = self
            .held
            .first_entry()
            .filter(|entry| entry.key().0 <= now)?;
        self.held_bytes -= ENTRY_SIZE + entry.get().1.len();
        Some(entry.remove())
    }
}

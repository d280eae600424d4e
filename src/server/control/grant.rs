//! How much memory a native job is promised, and the window that it gets from that.

use super::Control;
use super::registry::Readiness;
use crate::protocol::switch::native::memory;
use crate::protocol::wire::native::{Geometry, MAX_MESSAGE, MAX_SLOTS};
use crate::protocol::worker::batch_size;
use crate::server::port::FRAME_SOCKETS;

/// The smallest window that a job is promised.
const LEAST_WINDOW: usize = 2;
/// Beyond its least, a job takes at most this fraction of the free memory, so that others fit.
const SHARE: u64 = 4;

impl Control {
    fn job_memory(&self, workers: usize, geometry: &Geometry) -> u64 {
        self.data.threads() as u64 * memory(workers, geometry)
    }

    /// What to set aside for a new job of `workers`, whose message size is not known yet, when
    /// `free` bytes are left. It may be more than that.
    pub(super) fn reservation(&self, workers: usize, free: u64) -> u64 {
        let at = |window| self.job_memory(workers, &Geometry::new(MAX_MESSAGE, window));
        // Slots are a power of two, so smaller messages can need twice the slots for the same bytes.
        let wanted = at((2 * self.options.window / MAX_MESSAGE).clamp(1, MAX_SLOTS));
        wanted.min(free / SHARE).max(at(LEAST_WINDOW))
    }

    /// The largest window that the `reserved` bytes and every socket on the way can hold, and the
    /// memory that it takes.
    pub(super) fn grant(&self, ranks: &[Readiness], reserved: u64) -> (Geometry, u64) {
        let size = ranks
            .iter()
            .map(|rank| rank.message_size)
            .min()
            .unwrap_or(MAX_MESSAGE);
        // A UDP worker has a socket of the switch to itself, and RoCE workers share a few.
        let sharing = ranks
            .iter()
            .filter(|rank| rank.roce)
            .count()
            .div_ceil(FRAME_SOCKETS);
        let bytes = self.options.window.min(self.data.capacity / sharing.max(1));
        let windows = ranks.iter().map(|rank| rank.capacity);
        let mut window = windows
            .fold(bytes / size, usize::min)
            .clamp(1, MAX_SLOTS / 2);

        let memory = |window| self.job_memory(ranks.len(), &Geometry::new(size, window));
        while window > 1 && memory(window) > reserved {
            window -= 1;
        }
        if window > 2 * batch_size(size) {
            window -= window % batch_size(size);
        }
        (Geometry::new(size, window), memory(window))
    }
}

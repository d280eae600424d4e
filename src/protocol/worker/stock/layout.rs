//! How upstream's client spreads a tensor over threads, slots and memory. Workers that share a job
//! must agree on all of it, and nothing on the wire checks that they do.

use std::ops::Range;

use crate::protocol::wire::switchml::{MAX_SLOTS, packet_size_code};

/// Upstream's buffer is a whole number of these.
const HUGE_PAGE: usize = 2 << 20;
/// The most bytes in flight, far above upstream's 256 KiB.
const MAX_WINDOW: usize = 64 << 20;

/// The settings of a stock job that decide where each value travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    /// Upstream's `num_worker_threads`: the parts that a tensor is split into.
    pub threads: usize,
    /// Upstream's `max_outstanding_packets`, over all threads.
    pub outstanding_packets: usize,
    /// The bytes of values in a packet: four times upstream's `packet_numel`.
    pub packet_size: usize,
    /// The bytes in a RoCE message: four times upstream's `msg_numel`. `None` for UDP.
    pub message_size: Option<usize>,
}

impl Layout {
    /// The address of every RoCE worker's buffer. An answer goes to the address that any of them sent.
    pub const BUFFER_ADDRESS: u64 = 1 << 44;

    /// Upstream's defaults for RoCE.
    pub const ROCE: Self = Self {
        threads: 4,
        outstanding_packets: 256,
        packet_size: 1024,
        message_size: Some(4096),
    };

    /// Upstream's defaults for UDP.
    pub const UDP: Self = Self {
        message_size: None,
        ..Self::ROCE
    };

    /// Says what is wrong, if no job can have this layout. The other methods rely on it.
    pub fn check(&self) -> Result<(), String> {
        let (packet, message, packets) = (
            self.packet_size,
            self.block_size(),
            self.outstanding_packets,
        );
        if packet_size_code(packet).is_none() || packet == 128 && self.message_size.is_some() {
            return Err(format!(
                "the packet size is 256, 512, 1024, 2048 or 4096, not {packet}"
            ));
        }
        if !message.is_power_of_two() || message < packet {
            return Err(format!(
                "the message size is {packet} times a power of two, not {message}"
            ));
        }
        // Over UDP upstream leaves a window of unused slots after each thread's.
        let most =
            (MAX_WINDOW / packet).min(MAX_SLOTS / if self.message_size.is_some() { 1 } else { 2 });
        let unit = self.threads.saturating_mul(message / packet);
        if !(1..=most).contains(&packets) || !packets.is_multiple_of(unit) {
            return Err(format!(
                "the outstanding packets must be at most {most}, and a multiple of the threads times the \
                 packets in a message ({unit}), not {packets}"
            ));
        }
        Ok(())
    }

    /// The bytes of values in a message, which for floats share an exponent.
    pub fn block_size(&self) -> usize {
        self.message_size.unwrap_or(self.packet_size)
    }

    /// How many messages can be in flight. Each has a lane: a slot, and over RoCE a queue pair.
    pub fn lanes(&self) -> usize {
        self.outstanding_packets * self.packet_size / self.block_size()
    }

    /// The lanes of each thread.
    pub fn window(&self) -> usize {
        self.lanes() / self.threads
    }

    /// The length of a RoCE worker's buffer.
    pub fn buffer_len(&self) -> usize {
        (self.outstanding_packets * self.packet_size).next_multiple_of(HUGE_PAGE)
    }

    /// Where a lane's messages lie in that buffer.
    pub fn buffer_offset(&self, lane: usize) -> usize {
        let (thread, place) = (lane / self.window(), lane % self.window());
        thread * (self.buffer_len() / self.threads) + place * self.block_size()
    }

    /// The slot of a lane's first packet.
    pub(super) fn slot(&self, lane: usize) -> usize {
        match self.message_size {
            Some(message_size) => lane * (message_size / self.packet_size),
            None => lane + lane / self.window() * self.window(),
        }
    }

    /// The lane whose UDP packets use `slot`.
    pub(super) fn udp_lane(&self, slot: usize) -> Option<usize> {
        let (thread, place) = (slot / (2 * self.window()), slot % (2 * self.window()));
        (thread < self.threads && place < self.window()).then(|| thread * self.window() + place)
    }

    /// A thread's share of a tensor of `len` values.
    pub(super) fn share(&self, thread: usize, len: usize) -> Range<usize> {
        let start = |thread: usize| thread * (len / self.threads) + thread.min(len % self.threads);
        start(thread)..start(thread + 1)
    }
}

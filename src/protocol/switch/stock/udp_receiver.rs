//! The UDP receiver: with no PSN to go by, it judges a packet by its job number and id.
//!
//! Both checks are departures from the Tofino program, which looks at neither field.

use std::time::Duration;

use crate::protocol::state::Table;

use crate::protocol::switch::Drop;
use crate::protocol::wire::switchml::{MAX_SLOTS, UdpHeader};

/// The job number is 8 bits and wraps, so an old one proves nothing.
const MEMORY: Duration = Duration::from_secs(1);

/// A packet's place in its worker's traffic.
#[derive(Clone, Copy, Debug, Hash)]
pub(super) struct Label {
    /// The job number, unwrapped. A slot can rest for hundreds of jobs, but the worker cannot.
    job: i64,
    id: i64,
    slot: i64,
    set: usize,
    /// Each thread of a worker has a port.
    port: u16,
    at: Duration,
}

/// Where one thread of a worker puts its packets: in its slots in turn, from job to job.
#[derive(Clone, Copy, Debug, Hash)]
struct Thread {
    /// The packet with the highest id of its latest job.
    last: Label,
    /// The slot of that job's packet 0.
    origin: i64,
    lowest: i64,
    highest: i64,
}

impl Thread {
    fn origin_of(&self, job: i64) -> i64 {
        match job == self.last.job {
            true => self.origin,
            false => self.last.slot + 1,
        }
    }

    /// The id that a job's first packet in a slot should have.
    fn first_id(&self, label: &Label) -> i64 {
        match label.slot - self.origin_of(label.job) {
            ahead @ 0.. => ahead,
            behind => behind + self.highest + 1 - self.lowest,
        }
    }
}

/// What is known of one worker's packets.
#[derive(Clone, Debug, Default, Hash)]
pub(super) struct UdpReceiver {
    /// Its latest new contribution to each slot.
    slots: Table<i64, Label>,
    threads: Table<u16, Thread>,
    /// The latest contribution of its newest job.
    newest: Option<Label>,
}

impl UdpReceiver {
    /// Labels a packet from `port`, unless it must not reach its slot.
    pub fn check(&self, now: Duration, port: u16, header: &UdpHeader) -> Result<Label, Drop> {
        let is_recent = |label: &Label| now.saturating_sub(label.at) < MEMORY;
        let job = self.newest.map_or(header.job_number.into(), |newest| {
            let ahead = header.job_number.wrapping_sub(newest.job as u8);
            newest.job
                + if is_recent(&newest) {
                    i64::from(ahead as i8)
                } else {
                    i64::from(ahead)
                }
        });
        let label = Label {
            job,
            id: header.packet_id.get().into(),
            slot: header.pool_index().slot() as i64,
            set: header.pool_index().set(),
            port,
            at: now,
        };
        #[cfg(test)]
        if crate::protocol::switch::UNGUARDED.get() {
            return Ok(label);
        }
        let latest = self.slots.get(&label.slot);
        if latest
            .is_some_and(|latest| is_recent(latest) && (job, label.id) < (latest.job, latest.id))
        {
            return Err(Drop::LateCopy);
        }

        // Upstream's DPDK client resends each packet of a job's first window with the next one's id
        // and values, in its own slot: `dpdk_worker_thread.cc` counts on before it sets the timer.
        let is_mislabelled = match (latest, self.threads.get(&port)) {
            (Some(latest), _) if latest.job == job => {
                (label.set, label.id) == (latest.set, latest.id + 1)
            }
            (_, Some(thread)) => label.id == thread.first_id(&label) + 1,
            // A thread starts at an even slot, in set 0.
            (_, None) => (label.id, label.slot % 2, label.set) == (1, 0, 0),
        };
        match is_mislabelled {
            true => Err(Drop::Mislabelled),
            false => Ok(label),
        }
    }

    /// Notes a packet that was new to its slot.
    pub fn contributed(&mut self, label: Label) {
        self.slots.insert(label.slot, label);
        if self.newest.is_none_or(|newest| label.job >= newest.job) {
            self.newest = Some(label);
        }
        if self.threads.len() > MAX_SLOTS {
            self.threads.clear();
        }
        let thread = self.threads.entry(label.port).or_insert(Thread {
            last: label,
            origin: label.slot - label.id,
            lowest: label.slot,
            highest: label.slot,
        });
        thread.origin = match label.id {
            0 => label.slot,
            _ => thread.origin_of(label.job),
        };
        if (label.job, label.id) > (thread.last.job, thread.last.id) {
            thread.last = label;
        }
        thread.lowest = thread.lowest.min(label.slot);
        thread.highest = thread.highest.max(label.slot);
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;

    /// Thread 1 of upstream's client, as its source places packets.
    struct Client {
        receiver: UdpReceiver,
        window: u32,
        shift: u32,
        job: u8,
    }

    impl Client {
        fn new(window: u32) -> Self {
            Self {
                receiver: UdpReceiver::default(),
                window,
                shift: 0,
                job: 0,
            }
        }

        /// Sends the id `id` in the place of packet `place`.
        fn send(&mut self, place: u32, id: u32) -> Result<(), Drop> {
            let turn = (place + self.shift) % (2 * self.window);
            let mut header = UdpHeader::new_zeroed();
            header.job_number = self.job;
            header.packet_id.set(id);
            let slot = 2 * self.window + turn % self.window;
            header
                .set_slot
                .set((slot | (turn / self.window) << 15) as u16);
            let label = self.receiver.check(Duration::ZERO, 4001, &header)?;
            self.receiver.contributed(label);
            Ok(())
        }

        fn sum(&mut self, packets: u32) {
            for id in 0..packets {
                assert_eq!(self.send(id, id), Ok(()), "job {}, packet {id}", self.job);
            }
            self.shift += packets;
            self.job = self.job.wrapping_add(1);
        }
    }

    #[test]
    fn a_slot_that_is_used_again_many_jobs_later_takes_no_honest_packet_for_a_late_copy() {
        for window in [1, 64, 128, 200, 256] {
            let mut client = Client::new(window);
            (0..1000).for_each(|_| client.sum(1));
        }
    }

    #[test]
    fn the_resend_of_any_packet_of_a_first_window_is_known_whatever_was_lost() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let mut client = Client::new(rng.u32(1..7));
            (0..rng.u32(..4)).for_each(|_| client.sum(rng.u32(1..15)));
            let batch = rng.u32(1..=client.window);
            // One run of packets is lost, or none, and then the timers go off in order.
            let start = rng.u32(..batch);
            let lost = start..rng.u32(start..=batch);
            for id in (0..batch).filter(|id| !lost.contains(id)) {
                // Until every slot has been seen, a packet behind a loss may look mislabelled.
                let outcome = client.send(id, id);
                assert!(outcome.is_ok() || id >= lost.end && !lost.is_empty());
            }
            assert_eq!(client.send(start, start + 1), Err(Drop::Mislabelled));
        }
    }
}

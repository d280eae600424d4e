//! Model checks of the real switch and the real workers, in both dialects.
//!
//! Each test takes a small job through every schedule of loss, duplication and reordering, with a
//! bound only on how often a worker asks again. No rank may ever hold a wrong result, and from every
//! state the job must finish once the network behaves.

mod native;
mod search;
mod stock;

use std::time::Duration;

use self::search::{Outcome, Verdict, check};
use crate::protocol::state::bytes_of;
use crate::protocol::switch::{Switch, UNGUARDED, WorkerId};
use crate::protocol::wire::{Host, Mac, Packet, Transmit};
use crate::protocol::worker::stock::Layout;

/// A job: `tensors` sums, one after another, of `chunks` messages each.
#[derive(Clone, Copy, Debug)]
struct Job {
    workers: usize,
    tensors: usize,
    chunks: usize,
    /// How many probes or resends each worker may send.
    retries: u64,
}

impl Job {
    const fn new(workers: usize, tensors: usize, chunks: usize, retries: u64) -> Self {
        Self {
            workers,
            tensors,
            chunks,
            retries,
        }
    }

    /// A tensor of `rank`, where a chunk is `len` values. No two sets of chunks have the same sum.
    fn input(&self, rank: usize, tensor: usize, len: usize) -> Vec<i32> {
        let value = |chunk| 1 << ((tensor * self.chunks + chunk) * self.workers + rank);
        (0..self.chunks * len).map(|at| value(at / len)).collect()
    }

    fn sum(&self, tensor: usize, len: usize) -> Vec<i32> {
        let inputs: Vec<_> = (0..self.workers)
            .map(|rank| self.input(rank, tensor, len))
            .collect();
        let sum = |at| inputs.iter().map(|input: &Vec<i32>| input[at]).sum();
        (0..self.chunks * len).map(sum).collect()
    }
}

/// What a switch that has been given `inputs`, one at a time, has become.
fn drive<'a>(mut switch: Switch, inputs: impl Iterator<Item = Packet<'a>>) -> Outcome {
    let (now, mut sent) = (Duration::ZERO, Vec::new());
    for packet in inputs {
        sent.clear();
        let mut out = |to: Option<WorkerId>, transmit: Transmit<'_, '_>| {
            let rank = to.expect("no ARP or ping").rank.into();
            transmit.cut(|packet| sent.push((rank, packet.bytes.to_vec())));
        };
        switch.receive(now, packet, &mut out);
        switch.flush(now, &mut out);
    }
    Outcome {
        state: bytes_of(&switch),
        sent,
        ..Outcome::default()
    }
}

fn host(number: usize) -> Host {
    let ip = [198, 18, 0, number as u8].into();
    Host {
        mac: Mac::for_ip(ip),
        ip,
    }
}

const fn layout(lanes: usize, packets_in_a_message: Option<usize>) -> Layout {
    let (packets, message_size) = match packets_in_a_message {
        Some(packets) => (packets, Some(256 * packets)),
        None => (1, None),
    };
    Layout {
        threads: 1,
        outstanding_packets: lanes * packets,
        packet_size: 256,
        message_size,
    }
}

#[track_caller]
fn holds(model: &(impl search::Model + std::fmt::Debug)) {
    let verdict = check(model);
    println!("{model:?}: {verdict:?}");
    assert!(
        matches!(verdict, Verdict::Holds { states: 20.., .. }),
        "{verdict:#?}"
    );
}

#[test]
fn native_jobs_are_exact_and_finish() {
    for (job, window, slots) in [
        (Job::new(2, 3, 1, 1), 1, 1),
        (Job::new(2, 1, 2, 1), 2, 2),
        (Job::new(2, 2, 2, 0), 2, 4),
        (Job::new(3, 3, 1, 0), 1, 1),
    ] {
        holds(&native::Native { job, window, slots });
    }
}

#[test]
#[ignore = "over a million states: run it after changing the protocol"]
fn native_jobs_are_exact_and_finish_at_larger_sizes() {
    for (job, window, slots) in [
        (Job::new(2, 3, 1, 2), 1, 1),
        (Job::new(2, 1, 3, 1), 2, 2),
        (Job::new(2, 2, 3, 0), 2, 4),
    ] {
        holds(&native::Native { job, window, slots });
    }
}

#[test]
fn stock_jobs_are_exact_and_finish() {
    for (job, layout) in [
        (Job::new(2, 3, 1, 2), layout(1, Some(1))),
        (Job::new(2, 1, 3, 1), layout(1, Some(2))),
        (Job::new(3, 1, 3, 1), layout(1, Some(1))),
        (Job::new(2, 3, 1, 2), layout(1, None)),
        (Job::new(2, 2, 3, 1), layout(2, None)),
        (Job::new(3, 1, 3, 1), layout(1, None)),
    ] {
        holds(&stock::Stock { job, layout });
    }
}

#[test]
fn without_its_guard_each_dialect_adds_a_late_copy_into_a_later_sum() {
    UNGUARDED.set(true);
    let job = Job::new(2, 3, 1, 0);
    for verdict in [
        check(&native::Native {
            job,
            window: 1,
            slots: 1,
        }),
        check(&stock::Stock {
            job,
            layout: layout(1, Some(1)),
        }),
        check(&stock::Stock {
            job,
            layout: layout(1, None),
        }),
    ] {
        println!("{verdict:#?}");
        let Verdict::Wrong { why, .. } = verdict else {
            panic!("the fault was not found");
        };
        assert_eq!(why, search::WRONG_SUM);
    }
}

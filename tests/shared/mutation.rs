//! A quick, seeded round of fuzzing. Each test also checks that its inputs got past the first gate.

use aggswitch::internals::io::control::proto::worker_event::Event;
use aggswitch::internals::io::control::proto::{Register, RoceTarget, WorkerEvent};
use aggswitch::internals::protocol::switch::{Counters, Drop};
use aggswitch::internals::tools::capture::Reader;
use fastrand::Rng;
use prost::Message;

use crate::processes::{Switch, a_job_succeeds, eventually, status};
use crate::raw::{READY, joining};
use crate::targets::{self, CASES};

/// Changes `bytes` in a place or two, mostly among the first `head`.
fn mutate(random: &mut Rng, bytes: &mut Vec<u8>, head: usize) {
    for _ in 0..random.u8(1..3) {
        let reach = if random.u8(..8) > 0 { head } else { usize::MAX };
        let Some(at) = random.choice(0..bytes.len().min(reach)) else {
            return;
        };
        match random.u8(..10) {
            0 => bytes.truncate(at),
            1 => bytes.insert(at, bytes[random.usize(..bytes.len())]),
            2 => _ = bytes.remove(at),
            3 => bytes[at..].iter_mut().take(4).for_each(|byte| *byte = 0xff),
            4 => bytes[at] = random.choice([0, 1, 0x7f, 0x80, b'9']).unwrap(),
            5 => bytes[at] = random.u8(..),
            _ => bytes[at] ^= 1 << random.u8(..8),
        }
    }
}

/// `count` changed copies of some `seeds`.
fn mutants(seeds: Vec<Vec<u8>>, head: usize, count: usize) -> impl Iterator<Item = Vec<u8>> {
    let mut random = Rng::with_seed(1);
    seeds.into_iter().cycle().take(count).map(move |mut bytes| {
        mutate(&mut random, &mut bytes, head);
        bytes
    })
}

#[test]
fn damaged_frames_with_valid_checksums_are_counted() {
    let (mut random, mut total) = (Rng::with_seed(1), Counters::default());
    for case in (0..CASES.len()).cycle().take(600) {
        let (mut reader, mut data) = (Reader::new(CASES[case].1).unwrap(), vec![case as u8]);
        while let Some(frame) = reader.next_frame().unwrap() {
            let mut frame = frame.data.to_vec();
            if random.u8(..4) == 0 {
                mutate(&mut random, &mut frame, 112);
            }
            let raw = u16::from(random.u8(..16) == 0) << 15;
            data.extend((frame.len() as u16 | raw).to_le_bytes());
            data.extend(frame);
        }
        total += &targets::frames(&data);
    }
    use Drop::*;
    for reason in [
        BadHeader, BadLength, BadSlot, OverWindow, JobFailed, BadIcrc,
    ] {
        assert!(total.drops[reason] > 0, "{total:?}");
    }
    assert!(total.completed > 1000);
}

#[test]
fn hostile_messages_with_a_valid_key_and_crc_panic_neither_switch_nor_worker() {
    let mut random = Rng::with_seed(1);
    let scripts = (0..5000).map(|_| (0..random.usize(..400)).map(|_| random.u8(..)).collect());
    let finished = scripts.filter(|script: &Vec<u8>| targets::job(script));
    assert!((500..4500).contains(&finished.count()));
}

#[test]
fn damaged_captures_are_read_or_refused() {
    let words = |words: &[u32]| Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes()));
    // A pcapng section, an interface with a timestamp resolution, and a packet.
    let pcapng = [
        words(&[0x0a0d_0d0a, 28, 0x1a2b_3c4d, 1, !0, !0, 28]),
        words(&[1, 32, 1, 0, 0x0001_0009, 9, 0, 32]),
        words(&[6, 48, 0, 1, 1, 16, 16, 1, 2, 3, 4, 48]),
    ];
    assert_eq!(targets::capture(&pcapng.concat()), 1);
    let seeds = vec![pcapng.concat(), CASES[0].1.into()];
    let read = mutants(seeds, 200, 4000).filter(|file| targets::capture(file) > 0);
    assert!((400..3600).contains(&read.count()));
}

#[test]
fn damaged_configs_are_taken_or_refused() {
    let configs = CASES.iter().map(|case| case.0);
    let seeds = configs.chain(["loss=5%,delay=2ms,rank=1"]).map(Vec::from);
    let valid = mutants(seeds.collect(), usize::MAX, 7000).filter(|text| targets::config(text));
    assert!((100..6000).contains(&valid.count()));
}

#[test]
fn damaged_joins_leave_the_switch_as_it_was() {
    let switch = Switch::start(&[]);
    let stream = |targets| {
        let register = Event::Register(Register {
            targets,
            leader: None,
        });
        let events = [
            Event::Join(joining("job", 1, 2)),
            register,
            Event::Ready(READY),
        ];
        let encode = |event| WorkerEvent { event: Some(event) }.encode_length_delimited_to_vec();
        events.map(encode).concat()
    };
    let seeds = vec![stream(Vec::new()), stream(vec![RoceTarget::default()])];
    let admitted = mutants(seeds, 64, 400).filter(|data| targets::join(switch.address, data) > 0);
    assert!((40..360).contains(&admitted.count()));
    eventually(|| (status(switch.address).memory_granted == 0).then_some(()));
    assert!(!switch.process.log().contains("panicked"));
    a_job_succeeds(switch.address, "job");
}

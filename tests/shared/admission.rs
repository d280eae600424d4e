//! The budget, the limits, and workers that do not follow the join protocol.

use std::io::Write;
use std::process::Stdio;

use aggswitch::internals::io::control::proto::switch_event::Event as Reply;
use aggswitch::internals::io::control::proto::worker_event::Event;
use aggswitch::internals::io::control::proto::{Join, Leave, Ready, Register, RoceTarget};
use aggswitch::{Error, Group, Server};

use crate::harness::{aggswitch, check_sum};
use crate::processes::*;
use crate::raw::{self, READY, Stream, joining};

#[test]
fn a_job_beyond_the_budget_is_told_so_and_fits_once_others_have_ended() {
    let switch = Switch::start(&["--memory=1MiB"]);
    let mut jobs = Vec::new();
    while status(switch.address).memory_granted < 600 << 10 {
        let mut job = join(switch.address, &format!("job {}", jobs.len()), 2);
        each(&mut job, |group| check_sum(group, 100_000));
        jobs.push(job);
    }
    let reason = refusal(&named(switch.address, "large", 0, 12));
    assert!(
        reason.contains("of the switch's 1.0 MiB are free"),
        "{reason}"
    );

    drop(jobs);
    let mut job = join(switch.address, "large", 12);
    each(&mut job, |group| check_sum(group, 100_000));
    assert!(status(switch.address).memory_granted <= 1 << 20);
}

#[test]
fn absurd_joins_are_refused_under_a_memory_cap() {
    let switch = Switch::start(&[]);
    switch.process.cap_memory(128 << 20);
    let huge_secret = Join {
        secret: vec![1; 1 << 20],
        ..joining("job", 0, 2)
    };
    for (join, why) in [
        (joining("job", 0, 4_000_000_000), "1 to 1024 workers"),
        (joining("job", 0, 1025), "1 to 1024 workers"),
        (joining("job", 0, 0), "1 to 1024 workers"),
        (joining("job", 65_536, 2), "are 0 to 1"),
        (joining("", 0, 2), "1 to 256 bytes"),
        (joining(&"x".repeat(257), 0, 2), "1 to 256 bytes"),
        (joining(&"x".repeat(1 << 20), 0, 2), "too large"),
        (huge_secret, "too large"),
    ] {
        let reason = Stream::open(switch.address, Event::Join(join)).refusal();
        assert!(reason.contains(why), "{reason}");
    }
    let reason = Stream::open(switch.address, Event::Ready(READY)).refusal();
    assert!(reason.contains("starts with a join"), "{reason}");

    let rank = raw::Rank::admitted(switch.address, joining("job", 0, 2));
    let targets = vec![RoceTarget::default(); 1_000_000];
    rank.stream.send(Event::Register(Register {
        targets,
        leader: None,
    }));
    let Some(Reply::Ended(ended)) = rank.stream.reply() else {
        panic!("a million queue pairs were taken");
    };
    assert!(ended.reason.contains("too large"), "{}", ended.reason);
    assert_eq!(status(switch.address).memory_granted, 0);
    a_job_succeeds(switch.address, "job");
}

#[test]
fn a_worker_that_fails_or_talks_nonsense_while_its_job_forms_is_named() {
    let server = Server::on_loopback().unwrap();
    let register = |count| {
        let targets = vec![RoceTarget::default(); count];
        Event::Register(Register {
            targets,
            leader: None,
        })
    };
    let ready = |message_size| {
        Event::Ready(Ready {
            message_size,
            ..READY
        })
    };
    let cases = [
        (vec![], "died"),
        (
            vec![Event::Fail("no \x1b[2JGPU".into())],
            r"failed: no \u{1b}[2JGPU",
        ),
        (vec![Event::Fail("é".repeat(1 << 12))], "failed: ééé"),
        (vec![Event::Leave(Leave::default())], "left before the job"),
        (vec![Event::Join(joining("job", 1, 2))], "joined twice"),
        (vec![register(0), register(0)], "joined twice"),
        (vec![register(1)], "registered queue pairs that"),
        (vec![ready(1024)], "was ready before it registered"),
        (
            vec![register(0), ready(1024)],
            "was ready before it confirmed",
        ),
        (vec![register(0), ready(0)], "was refused: the message size"),
        (vec![register(0), ready(u32::MAX)], "was refused"),
    ];
    for (events, fate) in cases {
        let waiting = named(server.address(), "job", 0, 2);
        let waiting = std::thread::spawn(move || Group::join(&waiting).err().unwrap());
        eventually(|| server.has_jobs().then_some(()));
        let rank = raw::Rank::admitted(server.address(), joining("job", 1, 2));
        let _alive = (!events.is_empty()).then(move || {
            events.into_iter().for_each(|event| rank.stream.send(event));
            rank
        });
        let Error::Peer { rank: 1, reason } = waiting.join().unwrap() else {
            panic!("rank 1 was not blamed, though it {fate}");
        };
        assert!(reason.starts_with(&format!("rank 1 {fate}")), "{reason}");
    }
    a_job_succeeds(server.address(), "job");
}

#[test]
fn ranks_that_disagree_on_the_size_of_their_job_are_told() {
    let server = Server::on_loopback().unwrap();
    let _first = raw::Rank::admitted(server.address(), joining("job", 0, 2));
    let reason = refusal(&named(server.address(), "job", 2, 3));
    assert!(
        reason.contains("has 2 workers, and rank 2 says 3"),
        "{reason}"
    );
}

#[test]
fn a_capture_replays_in_a_fraction_of_its_size() {
    let case = concat!(env!("CARGO_MANIFEST_DIR"), "/pcaps/rxe-f32-4x1024");
    let golden = std::fs::read(format!("{case}/in.pcap")).unwrap();
    let (header, frames) = golden.split_at(24);
    let mut command = aggswitch(&["replay", "/dev/stdin", "--output=/dev/null", "--json"]);
    command.arg(format!("--config={case}/switch.toml"));
    let mut replay = Process::start(command.stdin(Stdio::piped()));
    replay.cap_memory(32 << 20);

    let (mut input, copies) = (
        replay.child.stdin.take().unwrap(),
        (256 << 20) / frames.len() + 1,
    );
    input.write_all(header).unwrap();
    (0..copies).for_each(|_| input.write_all(frames).unwrap());
    drop(input);
    let packets = replay.json()["packets_in"].as_u64().unwrap();
    assert!(replay.end().success() && packets > 0 && packets.is_multiple_of(copies as u64));
}

#[test]
fn sides_that_cannot_work_together_are_both_named() {
    use aggswitch::internals::io::control::proto::{Version, worker_event::Event};
    let server = aggswitch::Server::on_loopback().unwrap();
    let mut join = crate::raw::joining("job", 0, 1);
    join.version = Some(Version {
        protocol: 9,
        oldest: 8,
        release: "7.0.0".into(),
    });
    let reason = crate::raw::Stream::open(server.address(), Event::Join(join)).refusal();
    let start = "the worker speaks protocol 9 (aggswitch 7.0.0) and the switch protocol 2";
    assert!(
        reason.starts_with(start) && reason.ends_with("upgrade the switch"),
        "{reason}"
    );

    // The first release gave no version. Its workers are served, and its switches refused.
    assert_eq!(Version::check(None, Some(Version::of_switch())), Ok(()));
    let reason = Version::check(Some(Version::of_worker()), None).unwrap_err();
    assert!(reason.ends_with("protocol 1 (aggswitch 0.1.0): upgrade the switch"));
}

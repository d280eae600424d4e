//! Workers and switches that are killed, stopped, or go in good order.

use std::time::{Duration, Instant};

use aggswitch::internals::server::status::Symptom;
use aggswitch::internals::tools::capture::Reader;
use aggswitch::{Error, Op, Server};
use rustix::process::Signal;

use crate::harness::{aggswitch, check_sum};
use crate::processes::*;

#[test]
fn a_killed_worker_is_named_within_five_seconds_and_the_job_can_be_rerun() {
    let _turn = keep_deadlines();
    let switch = Switch::start(&[]);
    let mut ranks = switch.busy_job("training", 3);
    let killed = Instant::now();
    drop(ranks.remove(1));
    all_fail(&mut ranks, "rank 1 died");
    assert!(killed.elapsed() < Duration::from_secs(5));

    let status = status(switch.address);
    assert_eq!((status.jobs.len(), status.memory_granted), (0, 0));
    assert!(status.failed[0].reason.starts_with("rank 1 died"));
    a_job_succeeds(switch.address, "training");
}

#[test]
fn a_killed_switch_is_named_within_five_seconds_and_can_be_started_again() {
    let _turn = keep_deadlines();
    let switch = Switch::start(&[]);
    let (mut ranks, address) = (switch.busy_job("training", 3), switch.address);
    let killed = Instant::now();
    drop(switch);
    all_fail(&mut ranks, &format!("the switch at {address} died"));
    assert!(killed.elapsed() < Duration::from_secs(5));

    let listen = format!("--listen={address}");
    let _again = Switch::from(&mut aggswitch(&["run", "--json", &listen]));
    a_job_succeeds(address, "training");
}

#[test]
fn a_stopped_worker_is_named_by_status_and_then_by_the_others() {
    let _turn = keep_deadlines();
    let switch = Switch::start(&["--heartbeat-timeout=6s"]);
    let mut ranks = switch.busy_job("training", 3);
    ranks[2].signal(Signal::STOP);
    assert_eq!(diagnosis(switch.address, Symptom::Stalled).ranks, [2]);
    all_fail(&mut ranks[..2], "rank 2 sent no heartbeat for 6s");
    ranks[2].signal(Signal::CONT);
    all_fail(&mut ranks[2..], "rank 2 sent no heartbeat");
}

#[test]
fn a_switch_that_was_stopped_for_a_while_blames_no_worker() {
    let _turn = keep_deadlines();
    let switch = Switch::start(&["--heartbeat-timeout=3s"]);
    let mut groups = join(switch.address, "training", 4);
    switch.process.signal(Signal::STOP);
    std::thread::sleep(Duration::from_secs(4));
    switch.process.signal(Signal::CONT);
    std::thread::sleep(Duration::from_millis(300));
    each(&mut groups, |group| check_sum(group, 1000));
}

#[test]
fn sigterm_tells_the_workers_and_leaves_a_whole_capture() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.pcap");
    let mut switch = Switch::start(&["--pcap", path.to_str().unwrap()]);
    let mut ranks = switch.busy_job("training", 2);
    let counters = status(switch.address).counters;
    switch.process.signal(Signal::TERM);
    assert!(switch.process.end().success());
    all_fail(&mut ranks, "the switch was shut down");

    let (mut capture, mut frames) = (Reader::open(&path).unwrap(), 0);
    while capture.next_frame().unwrap().is_some() {
        frames += 1;
    }
    assert!(frames >= counters.packets_in + counters.packets_out);
}

#[test]
fn a_clean_leave_fails_only_what_still_needs_that_rank() {
    let server = Server::on_loopback().unwrap();
    let mut groups = join(server.address(), "training", 2);
    // Rank 1 is still waiting for its answer when rank 0 has gone.
    server.set_faults(&["delay=500ms,rank=1,direction=down".parse().unwrap()], 0);
    let (mut staying, mut leaving) = (groups.remove(1), groups.remove(0));
    std::thread::scope(|scope| {
        scope.spawn(move || check_sum(&mut leaving, 100));
        check_sum(&mut staying, 100);
    });
    let error = staying.allreduce(&mut [1], Op::Sum).unwrap_err();
    assert!(matches!(error, Error::Peer { rank: 0, .. }), "{error}");
    assert!(error.to_string().contains("left the job after 1"));
}

#[test]
fn a_live_rank_is_awaited_until_the_timeout_and_then_named() {
    let _turn = keep_deadlines();
    let switch = Switch::start(&["--heartbeat-timeout=3s"]);
    let mut groups = join(switch.address, "training", 3);
    for error in each(&mut groups[..2], |group| {
        group.set_timeout(Duration::from_secs(4)).unwrap();
        group.barrier().unwrap_err().to_string()
    }) {
        assert!(error.contains("after 4s: waiting for rank 2"), "{error}");
    }
}

#[test]
fn a_group_that_aborts_between_collectives_tells_the_others() {
    let server = aggswitch::Server::on_loopback().unwrap();
    let mut groups = join(server.address(), "job", 2);
    groups[0].canceller().abort("the disk is full");
    groups[1].set_timeout(Duration::from_secs(10)).unwrap();
    let error = groups[1].barrier().unwrap_err();
    assert_eq!(error.to_string(), "rank 0 failed: the disk is full");
}

#[test]
fn a_data_thread_that_dies_ends_the_jobs_of_its_switch() {
    let server = aggswitch::Server::on_loopback().unwrap();
    let mut group = join(server.address(), "job", 1).remove(0);
    server.data_plane().crash();
    eventually(|| server.has_failed().then_some(()));
    group.set_timeout(Duration::from_secs(10)).unwrap();
    let error = group.barrier().unwrap_err().to_string();
    assert!(error.contains("a data thread stopped"), "{error}");
}

#[test]
fn a_rank_that_comes_just_after_its_job_failed_is_told_and_a_rerun_is_not() {
    let _turn = keep_deadlines();
    let server = aggswitch::Server::on_loopback().unwrap();
    let alone = |job, rank, milliseconds| {
        let mut config = named(server.address(), job, rank, 2);
        config.timeout = Duration::from_millis(milliseconds);
        aggswitch::Group::join(&config)
    };
    assert!(alone("late", 0, 300).is_err() && alone("rerun", 0, 300).is_err());
    let error = alone("late", 1, 20_000).unwrap_err();
    assert!(matches!(error, Error::Peer { rank: 0, .. }), "{error}");
    assert!(
        error
            .to_string()
            .contains("before this rank came: rank 0 failed: timed out")
    );

    crate::harness::ranks(2, |rank| {
        std::thread::sleep(Duration::from_secs(1 - rank as u64));
        alone("rerun", rank, 20_000).unwrap().barrier().unwrap();
    });
}

#[test]
fn a_rank_that_leaves_one_switch_does_not_tell_the_others_that_it_has_died() {
    let servers = [(); 8].map(|()| Server::on_loopback().unwrap());
    let switches = servers
        .each_ref()
        .map(|it| it.address().to_string())
        .join(",");
    // Rank 1 is still waiting for its answer when the others go.
    servers[0].set_faults(&["delay=5ms,rank=1,direction=down".parse().unwrap()], 0);
    crate::harness::ranks(3, |rank| {
        let mut config = crate::harness::config(&switches, rank, 3);
        for number in 0..100 {
            config.job = number.to_string();
            aggswitch::Group::join(&config).unwrap().barrier().unwrap();
        }
    });
}

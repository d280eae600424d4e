//! Ranks that share a host, and so its memory.

use std::net::SocketAddrV4;
use std::time::{Duration, Instant};

use aggswitch::internals::protocol::host::Layout;
use aggswitch::internals::protocol::worker::Buffers;
use aggswitch::internals::server::status::Symptom;
use aggswitch::lab::RackOptions;
use aggswitch::server::ServerOptions;
use aggswitch::{Config, Error, Group, Op, Server, Transport};
use fastrand::Rng;
use rustix::process::Signal;

use crate::common;
use crate::harness::{Bridged, aggswitch, check_sum, job_status, output, ranks};
use crate::processes::*;
use crate::steps::{Step, random_call};

/// Uneven hosts, whose ranks are not consecutive.
const MIXED: [u16; 6] = [0, 1, 0, 2, 1, 0];

fn sharing(switch: SocketAddrV4, rank: usize, workers: usize) -> Config {
    let mut config = Config::new(switch, "test", rank, workers);
    config.timeout = PATIENCE;
    config
}

/// Joins each rank of `MIXED` from its host.
fn mixed(bridged: &Bridged, transport: Transport) -> Vec<Group> {
    ranks(MIXED.len(), |rank| {
        let host = &bridged.rack.hosts()[usize::from(MIXED[rank])];
        host.namespace().enter().unwrap();
        let mut config = sharing(bridged.server.address(), rank, MIXED.len());
        config.transport = transport;
        Group::join(&config).unwrap()
    })
}

fn check_random_calls(groups: &mut [Group], labels: &[u16]) {
    let (layout, mut rng) = (Layout::new(labels), Rng::with_seed(1));
    assert!(groups.iter().all(|group| group.hosts() == layout.hosts()));
    for most in [3000, 40_000, 3_000_000].repeat(20) {
        let call = random_call(&mut rng, labels.len(), most);
        let step = Step::new(call, labels.len(), &mut rng);
        let outputs = each(groups, |group| {
            let mut output = step.outputs[group.rank()].clone();
            let buffers = match step.in_place {
                true => Buffers::InPlace(&mut output),
                false => Buffers::Apart(&step.inputs[group.rank()], &mut output),
            };
            group.run(call, buffers).unwrap();
            output
        });
        assert!(outputs == step.expected(&layout), "{call} is wrong");
    }
}

#[test]
fn a_job_on_one_host_is_exact_and_sends_no_packet() {
    let server = Server::on_loopback().unwrap();
    let mut groups = ranks(3, |rank| {
        Group::join(&sharing(server.address(), rank, 3)).unwrap()
    });
    check_random_calls(&mut groups, &[0; 3]);
    let status = status(server.address());
    assert_eq!((status.counters.packets_in, status.memory_granted), (0, 0));
    let report = output(aggswitch(&["status", "--switch"]).arg(server.address().to_string()));
    assert!(report.contains("workers 3, hosts 1"), "{report}");
    assert_eq!(report.matches(" memory ").count(), 3, "{report}");
}

#[test]
fn uneven_hosts_are_exact_over_each_transport() {
    if !common::privileged() {
        return;
    }
    let threads = ServerOptions {
        threads: 2,
        ..ServerOptions::default()
    };
    let bridged = Bridged::with(3, RackOptions::default(), threads);
    for transport in [Transport::Udp, Transport::Roce] {
        check_random_calls(&mut mixed(&bridged, transport), &MIXED);
    }
}

#[test]
fn a_tensor_crosses_a_hosts_link_once() {
    if !common::privileged() {
        return;
    }
    const BLOCK: usize = 1 << 18;
    let bridged = Bridged::new(3, RackOptions::default());
    let mut groups = mixed(&bridged, Transport::Udp);
    let mut before = [[0; 2]; 3];
    // The blocks that each host has sent and received since the last look.
    let mut blocks = |work: fn(&mut Group)| {
        each(&mut groups, work);
        let hosts = job_status(&bridged.server).remove(0).workers;
        let now =
            [0, 1, 2].map(|host| [hosts[host].traffic.bytes_in, hosts[host].traffic.bytes_out]);
        let then = std::mem::replace(&mut before, now);
        [0, 1, 2].map(|host| [0, 1].map(|way| (now[host][way] - then[host][way]) / BLOCK as u64))
    };
    assert_eq!(blocks(|group| check_sum(group, BLOCK / 4)), [[1, 1]; 3]);
    let broadcast = blocks(|group| group.broadcast(&mut vec![0u8; BLOCK], 4).unwrap());
    assert_eq!(broadcast, [[0, 1], [1, 0], [0, 1]]);
    let allgather = blocks(|group| {
        group
            .allgather(&vec![0u8; BLOCK], &mut vec![0; 6 * BLOCK])
            .unwrap()
    });
    assert_eq!(allgather, [[3, 3], [2, 4], [1, 5]]);
}

#[test]
fn a_late_rank_is_named_on_every_host_and_its_neighbours_are_not() {
    if !common::privileged() {
        return;
    }
    let _turn = keep_deadlines();
    let bridged = Bridged::new(3, RackOptions::default());
    let mut groups = mixed(&bridged, Transport::Udp);
    let _late = groups.remove(2);
    for error in each(&mut groups, |group| {
        group.set_timeout(Duration::from_secs(4)).unwrap();
        group
            .allreduce(&mut [1; 9000], Op::Sum)
            .unwrap_err()
            .to_string()
    }) {
        assert!(error.ends_with("after 4s: waiting for rank 2"), "{error}");
    }
}

#[test]
fn a_rank_that_disagrees_with_its_host_is_named_on_every_host() {
    if !common::privileged() {
        return;
    }
    let bridged = Bridged::new(3, RackOptions::default());
    for error in each(&mut mixed(&bridged, Transport::Udp), |group| {
        let count = if group.rank() == 4 {
            1_000_001
        } else {
            1_000_000
        };
        group.allreduce(&mut vec![1; count], Op::Sum).unwrap_err()
    }) {
        let text = error.to_string();
        assert!(matches!(error, Error::Mismatch(_)), "{error:?}");
        assert!(
            text.contains("rank 4") && text.contains("1000001"),
            "{text}"
        );
    }
}

/// Three processes in the middle of calls of `size`, and the bytes that each shares.
fn busy_host(switch: &Switch, size: &str) -> (Vec<Process>, u64) {
    let start = |rank| {
        let mut command = switch.command(&["bench", "allreduce", "--json", "--job=training"]);
        command.args(["--workers=3", "--time=0", &format!("--rank={rank}")]);
        Process::start(command.arg(format!("--sizes={}", [size; 10_000].join(","))))
    };
    let mut processes = Vec::from_iter((0..3).map(start));
    assert_eq!(processes[0].json()["hosts"], 1);
    let maps = std::fs::read_to_string(format!("/proc/{}/maps", processes[0].child.id())).unwrap();
    // No file system has a name for it.
    let shared = maps.lines().filter(|line| line.contains(" rw-s "));
    let [line] = Vec::from_iter(shared)[..] else {
        panic!("{maps}")
    };
    assert!(line.ends_with("/memfd:aggswitch (deleted)"), "{line}");
    let mut ends = line
        .split([' ', '-'])
        .map(|end| u64::from_str_radix(end, 16));
    let [start, end] = [(); 2].map(|()| ends.next().unwrap().unwrap());
    (processes, end - start)
}

#[test]
fn a_rank_killed_in_a_call_is_named_within_five_seconds_and_memory_is_the_same_for_any_tensor() {
    let _turn = crowd_the_machine();
    let switch = Switch::start(&[]);
    let shared = [(0, "1MiB"), (1, "8MiB"), (2, "64MiB")].map(|(victim, size)| {
        let (mut ranks, shared) = busy_host(&switch, size);
        let killed = Instant::now();
        drop(ranks.remove(victim));
        all_fail(&mut ranks, &format!("rank {victim} died"));
        assert!(killed.elapsed() < Duration::from_secs(5));
        shared
    });
    assert!(
        shared == [shared[0]; 3] && shared[0] < 9 << 20,
        "{shared:?}"
    );
}

#[test]
fn a_rank_stopped_in_a_call_is_named_by_status_and_then_by_the_others() {
    let _turn = crowd_the_machine();
    let switch = Switch::start(&["--heartbeat-timeout=6s"]);
    let (mut ranks, _) = busy_host(&switch, "8MiB");
    ranks[2].signal(Signal::STOP);
    assert_eq!(diagnosis(switch.address, Symptom::Stalled).ranks, [2]);
    all_fail(&mut ranks[..2], "rank 2 sent no heartbeat for 6s");
    ranks[2].signal(Signal::CONT);
    all_fail(&mut ranks[2..], "rank 2 sent no heartbeat");
}

#[test]
fn a_rank_that_will_not_share_is_a_host_of_its_own() {
    let server = Server::on_loopback().unwrap();
    let mut groups = ranks(3, |rank| {
        let mut config = sharing(server.address(), rank, 3);
        config.shared_memory = rank != 1;
        Group::join(&config).unwrap()
    });
    check_random_calls(&mut groups, &[0, 1, 0]);
}

#[test]
fn a_call_takes_as_many_lanes_as_it_can_fill() {
    let options = ServerOptions {
        threads: 8,
        listen: "127.0.0.1:0".parse().unwrap(),
        ..ServerOptions::default()
    };
    let server = Server::start(options).unwrap();
    let mut groups = join(server.address(), "job", 2);
    let used = [8, 100, 128].map(|kib| {
        each(&mut groups, |group| check_sum(group, kib << 8));
        job_status(&server)
            .iter()
            .filter(|lane| lane.completed > 0)
            .count()
    });
    assert_eq!(used, [1, 6, 8]);
}

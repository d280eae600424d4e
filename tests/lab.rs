//! The rack, as a library and as the `lab` command.

mod common;

use std::io::{BufRead, BufReader};
use std::net::UdpSocket;
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};

use aggswitch::internals::io::attach::BridgePort;
use aggswitch::internals::io::ethtool;
use aggswitch::internals::tools::lab::{self, Host, Rack, RackOptions};

fn lab(options: &str, script: &str) -> Command {
    let mut lab = Command::new(env!("CARGO_BIN_EXE_aggswitch"));
    lab.arg("lab")
        .args(options.split(' '))
        .args(["--", "sh", "-c", script]);
    lab
}

fn sorted_lines(output: &Output) -> Vec<&str> {
    let mut lines: Vec<_> = str::from_utf8(&output.stdout).unwrap().lines().collect();
    lines.sort();
    lines
}

fn socket(host: &Host) -> UdpSocket {
    host.namespace()
        .run(|| UdpSocket::bind((host.ip(), 9)))
        .unwrap()
}

/// Sends `count` datagrams, one at a time, and counts those that arrive.
fn delivered(from: &UdpSocket, to: &UdpSocket, count: usize) -> usize {
    let drain = || std::iter::from_fn(|| to.recv(&mut [0; 8]).ok()).count();
    to.set_nonblocking(true).unwrap();
    let mut arrived = 0;
    for _ in 0..count {
        from.send_to(b"x", to.local_addr().unwrap()).unwrap();
        arrived += drain();
    }
    to.set_nonblocking(false).unwrap();
    to.set_read_timeout(Some(Duration::from_millis(200)))
        .unwrap();
    arrived + drain()
}

fn is_running(pid: &str) -> bool {
    // A zombie has no namespaces.
    std::fs::metadata(format!("/proc/{pid}/ns/net")).is_ok()
}

#[test]
fn a_link_goes_down_and_comes_back() {
    if !common::privileged() {
        return;
    }
    let rack = Rack::new(2, RackOptions::default()).unwrap();
    let (a, b) = (socket(&rack.hosts()[0]), socket(&rack.hosts()[1]));
    assert_eq!(delivered(&a, &b, 10), 10);
    rack.set_link(&rack.hosts()[1], false).unwrap();
    assert_eq!(delivered(&a, &b, 10), 0);
    rack.set_link(&rack.hosts()[1], true).unwrap();
    assert!((0..50).any(|_| delivered(&a, &b, 10) == 10));
}

#[test]
fn loss_is_the_same_between_hosts_and_from_a_switch() {
    if let Err(missing) = lab::find_program("nft", "nftables") {
        return common::skip(missing);
    }
    if !common::privileged() {
        return;
    }
    let rack = Rack::new(
        2,
        RackOptions {
            loss: 0.25,
            ..RackOptions::default()
        },
    )
    .unwrap();
    let attach = || BridgePort::attach(Rack::BRIDGE, Rack::SWITCH_IP, [2; 6]);
    let port = rack.namespace().run(attach).unwrap();
    let switch = port
        .namespace()
        .run(|| UdpSocket::bind((Rack::SWITCH_IP, 9)))
        .unwrap();
    let bridge = rack
        .namespace()
        .run(|| UdpSocket::bind((Rack::BRIDGE_IP, 9)))
        .unwrap();
    let (a, b) = (socket(&rack.hosts()[0]), socket(&rack.hosts()[1]));
    for (from, to) in [(&a, &b), (&switch, &a), (&a, &switch)] {
        // Seven standard deviations each way.
        assert!(delivered(from, to, 4000).abs_diff(3000) < 200);
    }
    assert_eq!(delivered(&bridge, &a, 100), 100);
}

#[test]
fn a_rate_holds_traffic_back_and_loses_none() {
    if !common::privileged() {
        return;
    }
    let rate = Some(8_000_000);
    let rack = Rack::new(
        2,
        RackOptions {
            rate,
            ..RackOptions::default()
        },
    )
    .unwrap();
    let (a, b) = (socket(&rack.hosts()[0]), socket(&rack.hosts()[1]));
    b.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
    let start = Instant::now();
    for _ in 0..50 {
        a.send_to(&[0; 8000], b.local_addr().unwrap()).unwrap();
        assert_eq!(b.recv(&mut [0; 9000]).unwrap(), 8000);
    }
    // 400,000 bytes, less the burst, at a million a second.
    assert!(start.elapsed() > Duration::from_millis(320));
}

#[test]
fn offloads_are_set_on_both_ends() {
    if !common::privileged() {
        return;
    }
    let options = RackOptions {
        segmentation_offload: false,
        receive_offload: true,
        ..RackOptions::default()
    };
    let rack = Rack::new(1, options).unwrap();
    let host = &rack.hosts()[0];
    for (namespace, name) in [
        (host.namespace(), "eth0"),
        (rack.namespace(), host.port_name()),
    ] {
        let offloads = namespace.run(|| ethtool::offloads(name)).unwrap();
        assert!(!offloads["tx-udp-segmentation"] && !offloads["tx-tcp-segmentation"]);
        assert!(offloads["rx-gro"] && offloads["tx-scatter-gather"]);
    }
}

#[test]
fn each_rank_has_its_place_and_whole_lines() {
    if !common::namespaces_work() {
        return;
    }
    let script =
        r#"printf "$RANK of "; sleep 0.1; printf "$WORLD_SIZE $MASTER_ADDR $GLOO_SOCKET_IFNAME""#;
    let output = lab("--workers 3 --no-switch", script).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let expected = [0, 1, 2].map(|rank| format!("{rank} of 3 198.18.0.1 eth0"));
    assert_eq!(sorted_lines(&output), expected);
}

#[test]
fn ranks_find_their_switches_on_the_bridge_or_on_hosts() {
    if !common::namespaces_work() {
        return;
    }
    let program = env!("CARGO_BIN_EXE_aggswitch");
    let script =
        format!("'{program}' bench allreduce --sizes 256KiB --time 0s >&2 && echo $AGGSWITCH");
    for (options, switches) in [
        ("--switches 2", "198.18.255.253:50099,198.18.255.253:50100"),
        (
            "--switches 2 --switch-rate 1gbit",
            "198.18.0.3:50099,198.18.0.4:50099",
        ),
    ] {
        for transport in ["udp", "roce"] {
            let mut lab = lab(&format!("--workers 2 {options}"), &script);
            let output = lab.env("AGGSWITCH_TRANSPORT", transport).output().unwrap();
            assert_eq!(sorted_lines(&output), [switches; 2], "{output:?}");
        }
    }
}

#[test]
fn a_failed_rank_ends_the_others_and_gives_its_status() {
    if !common::namespaces_work() {
        return;
    }
    let script = "[ $RANK = 1 ] && exit 7; echo $$; exec sleep 600";
    let output = lab("--workers 2 --no-switch --grace 1s", script)
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(7));
    assert!(!is_running(sorted_lines(&output)[0]));
}

#[test]
fn not_even_a_daemon_outlives_a_killed_lab() {
    if !common::namespaces_work() {
        return;
    }
    let script = "trap '' TERM; setsid sleep 600 & echo $$ $!; wait";
    let mut lab = lab("--workers 1 --no-switch", script)
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut pids = String::new();
    BufReader::new(lab.stdout.as_mut().unwrap())
        .read_line(&mut pids)
        .unwrap();
    assert_eq!(
        pids.split_whitespace()
            .filter(|pid| is_running(pid))
            .count(),
        2
    );
    lab.kill().unwrap();
    lab.wait().unwrap();
    let deadline = Instant::now() + Duration::from_secs(30);
    while pids.split_whitespace().any(is_running) {
        assert!(Instant::now() < deadline, "one of {pids} still runs");
        std::thread::sleep(Duration::from_millis(50));
    }
}

#[test]
fn bad_options_are_refused_with_the_reason() {
    if !common::namespaces_work() {
        return;
    }
    for (options, complaint) in [
        ("--workers 0", "from 1 to 256 hosts"),
        ("--workers 9999", "from 1 to 256 hosts"),
        ("--workers 1 --mtu 60", "MTU must lie between"),
        ("--workers 1 --rate 1kbit", "between 100kbit and"),
        (
            "--workers 1 --switch-arg --no-such-flag",
            "the switch did not start",
        ),
    ] {
        let output = lab(options, "echo ran").output().unwrap();
        assert!(!output.status.success() && output.stdout.is_empty());
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(errors.contains(complaint), "{options}: {errors}");
    }
}

#[test]
fn a_host_runs_several_ranks_which_bench_finds() {
    if !common::namespaces_work() {
        return;
    }
    let script = format!(
        "echo $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE; {} bench allreduce --time=0 --type=f32,f16,i8 --op=sum,avg --sizes=300KB",
        env!("CARGO_BIN_EXE_aggswitch")
    );
    let output = lab("--workers=2 --ranks-per-host=2", &script)
        .output()
        .unwrap();
    let title = "# aggswitch allreduce, 4 ranks, shared memory on 2 hosts, and udp between them";
    let mut lines = sorted_lines(&output);
    lines.retain(|line| line.starts_with(['0', '1', '2', '3']) || line.starts_with("# agg"));
    assert!(output.status.success());
    assert_eq!(lines, [title, "0/4 0/2", "1/4 1/2", "2/4 0/2", "3/4 1/2"]);
}

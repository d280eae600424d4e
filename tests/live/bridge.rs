//! `aggswitch run` as a guest on someone else's bridge or interface.

use std::io::{BufRead, BufReader};
use std::net::UdpSocket;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use aggswitch::internals::io::netlink::Netlink;
use aggswitch::internals::io::netns::Namespace;
use aggswitch::internals::protocol::wire::Frame;
use aggswitch::internals::tools::lab::{Rack, RackOptions, find_program};
use aggswitch::{Group, Transport};
use rustix::process::{Pid, Signal, kill_process};

use crate::common;
use crate::harness::{Bridged, aggswitch, check_sum, config, output, ranks};

struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn run(namespace: &Namespace, args: &[&str]) -> Running {
    let mut command = aggswitch(&["run", "--json", "--no-token"]);
    let command = namespace
        .contain(command.args(args))
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    let mut switch = Running(command.spawn().unwrap());
    let ready = BufReader::new(switch.0.stdout.as_mut().unwrap())
        .lines()
        .next();
    assert!(ready.is_some(), "{args:?} did not start");
    switch
}

/// The name, MTU and MAC of every interface on the rack's bridge, and of the bridge.
fn interfaces(rack: &Rack) -> Vec<(String, u32, [u8; 6])> {
    let all = rack
        .namespace()
        .run(|| Netlink::open()?.interfaces())
        .unwrap();
    all.into_iter()
        .map(|interface| (interface.name, interface.mtu, interface.mac))
        .collect()
}

#[test]
fn the_bridge_is_left_as_it_was_after_any_exit() {
    if !common::privileged() {
        return;
    }
    let rack = Rack::new(1, RackOptions::default()).unwrap();
    let before = interfaces(&rack);
    for signal in [Signal::TERM, Signal::KILL] {
        let mut switch = run(
            rack.namespace(),
            &["--bridge", Rack::BRIDGE, "--listen", "198.18.255.253"],
        );
        let during = interfaces(&rack);
        assert_eq!(
            (&during[..before.len()], during.len()),
            (&before[..], before.len() + 1)
        );
        kill_process(Pid::from_child(&switch.0), signal).unwrap();
        assert_eq!(switch.0.wait().unwrap().success(), signal == Signal::TERM);
        // The kernel takes a namespace apart in the background.
        let began = Instant::now();
        while interfaces(&rack) != before {
            assert!(
                began.elapsed() < Duration::from_secs(30),
                "{:?}",
                interfaces(&rack)
            );
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

#[test]
fn on_an_interface_it_serves_with_the_hosts_address_or_its_own() {
    let Ok(ping) = find_program("ping", "iputils-ping").map_err(common::skip) else {
        return;
    };
    if !common::privileged() {
        return;
    }
    let rack = Rack::new(3, RackOptions::default()).unwrap();
    let (hosts, listen) = (rack.hosts(), rack.hosts()[2].ip().to_string());
    for ip in [listen.as_str(), "198.18.200.1"] {
        let _switch = run(
            hosts[2].namespace(),
            &["--iface", "eth0", "--listen", &listen, "--ip", ip],
        );
        ranks(2, |rank| {
            hosts[rank].namespace().enter().unwrap();
            let mut config = config(&listen, rank, 2);
            config.transport = [Transport::Roce, Transport::Udp][rank];
            check_sum(&mut Group::join(&config).unwrap(), 100_003);
        });
        let said = output(
            hosts[0]
                .namespace()
                .contain(Command::new(&ping).args(["-c", "2", "-i", "0.2", ip])),
        );
        assert!(said.contains("2 received, 0% packet loss"), "{said}");
    }
}

#[test]
fn ranks_share_a_host_and_choose_their_source_ports() {
    if !common::privileged() {
        return;
    }
    let bridged = Bridged::new(1, RackOptions::default());
    let folder = tempfile::tempdir().unwrap();
    let pcap = folder.path().join("switch.pcap");
    let recording = bridged.server.record(&pcap).unwrap();
    let host = &bridged.rack.hosts()[0];
    ranks(2, |rank| {
        host.namespace().enter().unwrap();
        let mut config = config(bridged.server.address(), rank, 2);
        (config.transport, config.source_port) = (Transport::Roce, Some(50_000 + rank as u16));
        check_sum(&mut Group::join(&config).unwrap(), 100_003);
        // The port is held, or this host would answer each result with ICMP.
        let mut group = Group::join(&config).unwrap();
        assert!(UdpSocket::bind((host.ip(), 4791)).is_err());
        group.barrier().unwrap();
    });
    recording.finish().unwrap();

    let (mut reader, mut seen) = (
        aggswitch::internals::tools::capture::Reader::open(&pcap).unwrap(),
        std::collections::BTreeSet::new(),
    );
    while let Some(frame) = reader.next_frame().unwrap() {
        if let Ok(Frame::Udp(envelope, _)) = Frame::parse(frame.data) {
            seen.insert(envelope.source_socket().to_string());
        }
    }
    let expected =
        [host.ip(), Rack::SWITCH_IP].map(|ip| [50_000, 50_001].map(|port| format!("{ip}:{port}")));
    assert_eq!(Vec::from_iter(seen), expected.concat());
}

#[test]
fn an_idle_switch_sleeps() {
    let mut command = aggswitch(&["run", "--json", "--listen", "127.0.0.1:0"]);
    let mut switch = Running(
        command
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap(),
    );
    let ready = BufReader::new(switch.0.stdout.as_mut().unwrap())
        .lines()
        .next()
        .unwrap()
        .unwrap();
    let ready: serde_json::Value = serde_json::from_str(&ready).unwrap();
    let mut group = Group::join(&config(ready["listen"].as_str().unwrap(), 0, 1)).unwrap();
    check_sum(&mut group, 1000);

    // A thread that polls is always runnable, however busy the machine is.
    let all_asleep = || {
        let mut threads = std::fs::read_dir(format!("/proc/{}/task", switch.0.id())).unwrap();
        threads.all(|thread| {
            std::fs::read_to_string(thread.unwrap().path().join("stat"))
                .unwrap()
                .contains(") S ")
        })
    };
    let asleep = (0..100).filter(|_| {
        std::thread::sleep(Duration::from_millis(10));
        all_asleep()
    });
    assert!(asleep.count() >= 50);
}

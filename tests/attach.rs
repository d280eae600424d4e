//! The switch's port on a bridge, and the lookups that find it.

mod common;

use std::io::ErrorKind;
use std::net::{Ipv4Addr, UdpSocket};
use std::time::Duration;

use aggswitch::internals::io::attach::BridgePort;
use aggswitch::internals::io::netlink::{Interface, Netlink, VethEnd};
use aggswitch::internals::io::netns::Namespace;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_REQUEST, NetlinkMessage};
use netlink_packet_route::RouteNetlinkMessage;
use netlink_packet_route::link::{InfoKind, LinkAttribute, LinkInfo, LinkMessage};
use rustix::net::{AddressFamily, SendFlags, SocketType};

const BRIDGE_IP: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
const SWITCH_IP: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 254);
const SWITCH_MAC: [u8; 6] = [2, 0, 0, 0, 0, 0xfe];

/// Moves this thread to a new namespace with what `ip link add br0 mtu 9000 type bridge` makes:
/// a bridge whose MAC and MTU follow its ports.
fn fresh_bridge() -> (Netlink, Interface) {
    Namespace::new().unwrap().enter().unwrap();
    let mut link = LinkMessage::default();
    link.attributes = vec![
        LinkAttribute::IfName("br0".into()),
        LinkAttribute::Mtu(9000),
        LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Bridge)]),
    ];
    let mut request = NetlinkMessage::from(RouteNetlinkMessage::NewLink(link));
    request.header.flags = NLM_F_REQUEST | NLM_F_CREATE;
    request.finalize();
    let mut bytes = vec![0; request.buffer_len()];
    request.serialize(&mut bytes);
    let socket = rustix::net::socket(AddressFamily::NETLINK, SocketType::RAW, None).unwrap();
    rustix::net::send(socket, &bytes, SendFlags::empty()).unwrap();

    let mut netlink = Netlink::open().unwrap();
    let bridge = netlink.interface("br0").unwrap();
    netlink.set_up(&bridge, true).unwrap();
    netlink.add_address(&bridge, BRIDGE_IP, 24).unwrap();
    (netlink, bridge)
}

fn mac_and_mtu() -> ([u8; 6], u32) {
    let bridge = Interface::by_name("br0").unwrap();
    (bridge.mac, bridge.mtu)
}

#[test]
fn an_empty_bridge_keeps_its_mac_and_mtu() {
    if !common::privileged() {
        return;
    }
    let (mut netlink, bridge) = fresh_bridge();
    let first = BridgePort::attach("br0", SWITCH_IP, SWITCH_MAC).unwrap();
    let second = BridgePort::attach("br0", Ipv4Addr::new(198, 18, 0, 253), [2; 6]).unwrap();
    assert_eq!(mac_and_mtu(), (bridge.mac, 9000));
    assert_eq!(first.interface().mac, SWITCH_MAC);
    assert_eq!(first.interface().mtu, 9000);
    drop((first, second));
    assert_eq!(mac_and_mtu(), (bridge.mac, 9000));
    let interfaces = netlink.interfaces().unwrap();
    assert!(!interfaces.iter().any(|i| i.name.starts_with("agg")));
}

#[test]
fn a_bridge_of_libvirt_taps_keeps_its_mac_and_mtu() {
    if !common::privileged() {
        return;
    }
    let (mut netlink, bridge) = fresh_bridge();
    let near = VethEnd {
        name: "vnet0",
        mac: [0xfe, 0x54, 0, 1, 2, 3],
    };
    let far = VethEnd {
        name: "eth0",
        mac: [2; 6],
    };
    let guest = Namespace::new().unwrap();
    let tap = netlink.add_veth(near, far, &guest, 4200).unwrap();
    netlink.enslave(&tap, &bridge).unwrap();
    let port = BridgePort::attach("br0", SWITCH_IP, SWITCH_MAC).unwrap();
    assert_eq!(mac_and_mtu(), (near.mac, 4200));
    drop(port);
    assert_eq!(mac_and_mtu(), (near.mac, 4200));
}

#[test]
fn the_ports_kernel_resolves_neighbours_but_answers_no_arp() {
    if !common::privileged() {
        return;
    }
    let (mut netlink, bridge) = fresh_bridge();
    let port = BridgePort::attach("br0", SWITCH_IP, SWITCH_MAC).unwrap();
    netlink.await_running(&bridge).unwrap();
    let inside = port
        .namespace()
        .run(|| UdpSocket::bind((SWITCH_IP, 9)))
        .unwrap();
    let outside = UdpSocket::bind((BRIDGE_IP, 9)).unwrap();

    outside.send_to(b"in", (SWITCH_IP, 9)).unwrap();
    inside
        .set_read_timeout(Some(Duration::from_millis(200)))
        .unwrap();
    assert_eq!(
        inside.recv(&mut [0; 8]).unwrap_err().kind(),
        ErrorKind::WouldBlock
    );

    inside.send_to(b"out", (BRIDGE_IP, 9)).unwrap();
    outside
        .set_read_timeout(Some(Duration::from_secs(10)))
        .unwrap();
    assert_eq!(outside.recv(&mut [0; 8]).unwrap(), 3);

    let route = Interface::toward(SWITCH_IP).unwrap();
    assert_eq!(route.interface.ipv4, [(BRIDGE_IP, 24)]);
    assert_eq!(
        (route.source, route.gateway, route.mtu),
        (BRIDGE_IP, None, 9000)
    );
}

#[test]
fn a_wrong_bridge_is_named() {
    if !common::privileged() {
        return;
    }
    let (mut netlink, bridge) = fresh_bridge();
    netlink.set_up(&bridge, false).unwrap();
    for (name, complaint) in [
        ("br0", "bridge br0 is down"),
        ("lo", "lo is not a bridge"),
        ("br1", "no network interface named \"br1\""),
        ("a-name-too-long-for-linux", "no network interface named"),
    ] {
        let error = BridgePort::attach(name, SWITCH_IP, SWITCH_MAC).unwrap_err();
        assert!(error.to_string().contains(complaint), "{error}");
    }
    let error = Interface::toward(SWITCH_IP).unwrap_err();
    assert!(error.to_string().contains("no route to 198.18.0.254"));
}

//! The bridge and its hosts.

use std::io::{self, ErrorKind};
use std::net::Ipv4Addr;

use super::link::{bucket, drop_frames};
use crate::io::ethtool::set_offloads;
use crate::io::netlink::{Interface, Netlink, VethEnd};
use crate::io::netns::{Namespace, set_sysctl};
use crate::protocol::wire::Mac;

/// With these off, the kernel cuts super-frames and fills in checksums, as a NIC would.
const SEND_OFFLOADS: &[&str] = &[
    "tx-checksum-ip-generic",
    "tx-gso-list",
    "tx-tcp-segmentation",
    "tx-tcp6-segmentation",
    "tx-udp-segmentation",
];
const RECEIVE_OFFLOADS: &[&str] = &["rx-gro", "rx-udp-gro-forwarding"];

/// What a rack's links are like.
#[derive(Clone, Copy, Debug)]
pub struct RackOptions {
    /// Every link's MTU.
    pub mtu: u32,
    /// The rate of each host's link, each way, in bits a second with Ethernet headers counted.
    /// `None` is as fast as the processors go.
    pub rate: Option<u64>,
    /// Whether super-frames cross the links whole. With loss they never do.
    pub segmentation_offload: bool,
    /// Whether both ends of each link merge the frames that they receive (GRO).
    pub receive_offload: bool,
    /// The chance, from 0 to 1, that an IPv4 frame is lost in crossing the bridge, whatever its protocol
    /// and direction. Traffic with the bridge's own address is spared.
    pub loss: f64,
}

impl Default for RackOptions {
    fn default() -> Self {
        Self {
            mtu: 9000,
            rate: None,
            segmentation_offload: true,
            receive_offload: false,
            loss: 0.0,
        }
    }
}

/// A bridge in a network namespace of its own, with hosts on it. Nothing else on the machine can see it.
#[derive(Debug)]
pub struct Rack {
    namespace: Namespace,
    netlink: Netlink,
    bridge: Interface,
    options: RackOptions,
    hosts: Vec<Host>,
}

/// A network namespace whose `eth0` is on the rack's bridge.
#[derive(Clone, Debug)]
pub struct Host {
    namespace: Namespace,
    ip: Ipv4Addr,
    interface: Interface,
    port: Interface,
}

impl Rack {
    /// The bridge's name.
    pub const BRIDGE: &str = "br0";
    /// The bridge's own address, on which a switch in the rack's namespace takes joins.
    pub const BRIDGE_IP: Ipv4Addr = Ipv4Addr::new(198, 18, 255, 253);
    /// The address kept for the first switch on the bridge.
    pub const SWITCH_IP: Ipv4Addr = Ipv4Addr::new(198, 18, 255, 254);
    /// The prefix length of the rack's network, which is in the range kept for benchmarks (RFC 2544).
    pub const PREFIX: u8 = 16;
    /// The most hosts in a rack.
    pub const MAX_HOSTS: usize = 256;

    /// Builds a rack with `hosts` hosts, at 198.18.0.1 and up. The caller must be root, if only
    /// by [`become_root_in_user_namespace`](super::become_root_in_user_namespace).
    pub fn new(hosts: usize, options: RackOptions) -> io::Result<Self> {
        require(
            (576..=65535).contains(&options.mtu),
            "the MTU must lie between 576 and 65535",
        )?;
        require(
            (0.0..=1.0).contains(&options.loss),
            "loss must lie between 0 and 1",
        )?;
        require_room(hosts)?;
        let namespace = Namespace::new()?;
        let (netlink, bridge) = namespace.run(|| {
            let mut netlink = boot()?;
            for table in ["iptables", "ip6tables", "arptables"] {
                set_sysctl(&format!("bridge/bridge-nf-call-{table}"), "0")?;
            }
            let bridge =
                netlink.add_bridge(Self::BRIDGE, Mac::for_ip(Self::BRIDGE_IP).0, options.mtu)?;
            netlink.add_address(&bridge, Self::BRIDGE_IP, Self::PREFIX)?;
            netlink.set_up(&bridge, true)?;
            io::Result::Ok((netlink, bridge))
        })?;
        if options.loss > 0.0 {
            drop_frames(
                &namespace,
                "bridge",
                "forward",
                "iifname \"host*\"",
                options.loss,
            )?;
        }
        let mut rack = Self {
            namespace,
            netlink,
            bridge,
            options,
            hosts: Vec::new(),
        };
        for _ in 0..hosts {
            rack.add_host(options.rate)?;
        }
        Ok(rack)
    }

    /// The address kept for the switch numbered `index`, from 0, on the bridge.
    pub fn switch_ip(index: u8) -> Ipv4Addr {
        match index {
            0 => Self::SWITCH_IP,
            _ => Ipv4Addr::from_bits(Self::BRIDGE_IP.to_bits() - u32::from(index)),
        }
    }

    /// The namespace that holds the bridge.
    pub fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    /// The hosts, in the order in which they were added.
    pub fn hosts(&self) -> &[Host] {
        &self.hosts
    }

    /// Adds a host whose link has its own `rate`.
    pub fn add_host(&mut self, rate: Option<u64>) -> io::Result<Host> {
        let host = self.add(rate, self.options)?;
        host.namespace
            .run(|| Netlink::open()?.add_address(&host.interface, host.ip, Self::PREFIX))?;
        Ok(host)
    }

    /// Adds a host whose kernel leaves its address to a virtual machine, and gets only whole frames.
    pub fn add_guest_host(&mut self) -> io::Result<Host> {
        let plain = RackOptions {
            segmentation_offload: false,
            receive_offload: false,
            ..self.options
        };
        self.add(plain.rate, plain)
    }

    /// Unplugs a host's cable, or plugs it in again.
    pub fn set_link(&self, host: &Host, up: bool) -> io::Result<()> {
        self.namespace
            .run(|| Netlink::open()?.set_up(&host.port, up))
    }

    fn add(&mut self, rate: Option<u64>, options: RackOptions) -> io::Result<Host> {
        let index = self.hosts.len();
        require_room(index + 1)?;
        let is_sane = rate.is_none_or(|rate| (100_000..=1_000_000_000_000).contains(&rate));
        require(
            is_sane,
            "a link's rate must lie between 100kbit and 1000gbit",
        )?;
        let ip = Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 0, 1).to_bits() + index as u32);
        let [.., high, low] = ip.octets();
        let near = VethEnd {
            name: &format!("host{index}"),
            mac: [0xfe, 0, 0, 0, high, low],
        };
        let far = VethEnd {
            name: "eth0",
            mac: Mac::for_ip(ip).0,
        };
        let namespace = Namespace::new()?;
        let mut inside = namespace.run(boot)?;
        let port = self.netlink.add_veth(near, far, &namespace, options.mtu)?;
        let interface = inside.interface(far.name)?;
        self.netlink.enslave(&port, &self.bridge)?;
        self.namespace
            .run(|| bring_up(&mut self.netlink, &port, rate, options))?;
        namespace.run(|| bring_up(&mut inside, &interface, rate, options))?;
        if options.loss > 0.0 {
            // A switch on the bridge sends super-frames, which are only cut as they leave it.
            let from_switch = format!("ip saddr 198.18.255.0/24 ip saddr != {}", Self::BRIDGE_IP);
            drop_frames(
                &namespace,
                "netdev",
                "ingress device eth0",
                &from_switch,
                options.loss,
            )?;
        }
        inside.await_running(&interface)?;
        self.netlink.await_running(&port)?;
        self.netlink.await_running(&self.bridge)?;
        let host = Host {
            namespace,
            ip,
            interface,
            port,
        };
        self.hosts.push(host.clone());
        Ok(host)
    }
}

impl Host {
    /// The namespace in which to run the host's threads and commands.
    pub fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    /// The host's address.
    pub fn ip(&self) -> Ipv4Addr {
        self.ip
    }

    /// The name of the host's port on the bridge, in the rack's namespace.
    pub fn port_name(&self) -> &str {
        &self.port.name
    }

    /// The host's `eth0`.
    pub(super) fn interface(&self) -> &Interface {
        &self.interface
    }
}

/// Readies the calling thread's new namespace: loopback up, no IPv6 chatter, no routing.
fn boot() -> io::Result<Netlink> {
    set_sysctl("ipv6/conf/default/disable_ipv6", "1")?;
    set_sysctl("ipv4/ip_forward", "0")?;
    let mut netlink = Netlink::open()?;
    let loopback = netlink.interface("lo")?;
    netlink.set_up(&loopback, true)?;
    Ok(netlink)
}

fn bring_up(
    netlink: &mut Netlink,
    end: &Interface,
    rate: Option<u64>,
    options: RackOptions,
) -> io::Result<()> {
    if !options.segmentation_offload || options.loss > 0.0 {
        set_offloads(&end.name, SEND_OFFLOADS, false)?;
    }
    if options.receive_offload {
        set_offloads(&end.name, RECEIVE_OFFLOADS, true)?;
    }
    if let Some(rate) = rate {
        netlink.pace(end, bucket(rate))?;
    }
    netlink.set_up(end, true)
}

fn require_room(hosts: usize) -> io::Result<()> {
    let complaint = format!("a rack holds at most {} hosts", Rack::MAX_HOSTS);
    require(hosts <= Rack::MAX_HOSTS, &complaint)
}

fn require(condition: bool, complaint: &str) -> io::Result<()> {
    condition
        .then_some(())
        .ok_or_else(|| io::Error::new(ErrorKind::InvalidInput, complaint))
}

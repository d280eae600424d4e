//! The switch's own port on an existing Linux bridge.

use std::io::{self, ErrorKind};
use std::net::Ipv4Addr;

use super::netlink::{Interface, Netlink, VethEnd};
use super::netns::{Namespace, set_sysctl};

/// The MTU to which a bridge falls back when its last port leaves.
const ETHERNET_MTU: u32 = 1500;

/// A veth pair with one end on a bridge and the other in a namespace that only this process holds.
///
/// The port goes away when this is dropped or the process ends, however it ends.
#[derive(Debug)]
pub struct BridgePort {
    namespace: Namespace,
    inside: Netlink,
    interface: Interface,
    port_name: String,
}

impl BridgePort {
    /// Plugs a host with addresses `ip` and `mac` into `bridge`, which keeps its MTU and MAC.
    ///
    /// The namespace's kernel resolves neighbours and serves sockets, but answers neither ARP nor
    /// ping: the pipeline does.
    pub fn attach(bridge: &str, ip: Ipv4Addr, mac: [u8; 6]) -> io::Result<Self> {
        let mut outside = Netlink::open()?;
        let bridge = outside.interface(bridge)?;
        let name = &bridge.name;
        if !bridge.is_bridge {
            let text =
                format!("{name} is not a bridge (--iface attaches to an ordinary interface)");
            return Err(io::Error::new(ErrorKind::InvalidInput, text));
        }
        if !bridge.is_up {
            let text = format!("bridge {name} is down (`ip link set {name} up` brings it up)");
            return Err(io::Error::new(ErrorKind::NetworkDown, text));
        }

        let namespace = Namespace::new()?;
        let mut inside = namespace.run(|| {
            set_sysctl("ipv6/conf/default/disable_ipv6", "1")?;
            // A new namespace inherits the host's forwarding, and would route strays back out.
            set_sysctl("ipv4/ip_forward", "0")?;
            set_sysctl("ipv4/conf/all/arp_ignore", "8")?;
            set_sysctl("ipv4/icmp_echo_ignore_all", "1")?;
            Netlink::open()
        })?;

        // A bridge takes the lowest MAC among its ports, and libvirt's taps already begin fe:54.
        let [a, b, c, d, ..] = getrandom::u64().map_err(io::Error::other)?.to_ne_bytes();
        let port_name = format!("agg{a:02x}{b:02x}{c:02x}{d:02x}");
        let near = VethEnd {
            name: &port_name,
            mac: [0xfe, 0xff, a, b, c, d],
        };
        let far = VethEnd { name: "agg0", mac };
        let port = outside.add_veth(near, far, &namespace, bridge.mtu)?;
        set_sysctl(&format!("ipv6/conf/{port_name}/disable_ipv6"), "1")?;
        pin(&mut outside, &bridge, port.mac)?;
        outside.enslave(&port, &bridge)?;
        outside.set_up(&port, true)?;

        let interface = inside.interface(far.name)?;
        inside.add_address(&interface, ip, 32)?;
        inside.set_up(&interface, true)?;
        inside.add_default_route(&interface)?;
        inside.await_running(&interface)?;
        outside.await_running(&port)?;
        Ok(Self {
            interface: inside.interface(far.name)?,
            namespace,
            inside,
            port_name,
        })
    }

    /// The namespace in which to open the switch's sockets.
    pub fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    /// The end of the pair inside that namespace.
    pub fn interface(&self) -> &Interface {
        &self.interface
    }

    /// The name of the end on the bridge.
    pub fn port_name(&self) -> &str {
        &self.port_name
    }
}

impl Drop for BridgePort {
    fn drop(&mut self) {
        // The kernel would do this with the namespace, but later. It fails if the port is already gone.
        let _ = self.inside.delete(&self.interface);
    }
}

/// Makes the bridge's MAC and MTU its own wherever it would take them from a new port, and lose
/// them when that port left: a bridge follows its ports only in what was never set by hand.
fn pin(netlink: &mut Netlink, bridge: &Interface, port_mac: [u8; 6]) -> io::Result<()> {
    let interfaces = netlink.interfaces()?;
    let empty = !interfaces
        .iter()
        .any(|i| i.controller == Some(bridge.index));
    if (empty || port_mac < bridge.mac) && bridge.mac != [0; 6] {
        netlink.set_mac(bridge, bridge.mac)?;
    }
    if empty && bridge.mtu != ETHERNET_MTU {
        // Setting the MTU that it already has would not count.
        netlink.set_mtu(bridge, ETHERNET_MTU)?;
        netlink.set_mtu(bridge, bridge.mtu)?;
    }
    Ok(())
}

//! Lists RDMA devices from sysfs, and chooses the port and GID that reach a switch.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::io::sysfs::{list, read};

/// An RDMA device.
#[derive(Clone, Debug, Serialize)]
pub struct Device {
    /// Its name, such as `mlx5_0` or `rxe0`.
    pub name: String,
    /// Its ports.
    pub ports: Vec<Port>,
    /// Its folder in sysfs.
    #[serde(skip)]
    pub folder: PathBuf,
}

/// A port of an RDMA device.
#[derive(Clone, Debug, Serialize)]
pub struct Port {
    /// Its number, from 1.
    pub number: u8,
    /// Whether its link is up.
    pub is_active: bool,
    /// Whether it is Ethernet, as RoCE needs, and not InfiniBand.
    pub is_ethernet: bool,
    /// The entries in use in its GID table.
    pub gids: Vec<Gid>,
}

/// One of a port's addresses.
#[derive(Clone, Debug, Serialize)]
pub struct Gid {
    /// Its place in the table, which differs between devices and between boots.
    pub index: u16,
    /// The address.
    pub address: IpAddr,
    /// Whether it is for RoCEv2. A card lists each address for RoCEv1 too.
    pub is_roce_v2: bool,
    /// The network interface that has the address.
    pub interface: Option<String>,
}

/// The place from which a worker sends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Source {
    /// The device's name.
    pub device: String,
    /// The port's number.
    pub port: u8,
    /// The GID's index.
    pub gid_index: u8,
    /// The GID's address.
    pub ip: Ipv4Addr,
    /// The network interface that has the address.
    pub interface: String,
}

impl Device {
    /// Lists the devices under `sysfs`, by name.
    pub fn list(sysfs: &Path) -> Vec<Self> {
        let device = |(name, folder): (String, PathBuf)| Self {
            name,
            ports: list(folder.join("ports"))
                .iter()
                .filter_map(Port::read)
                .collect(),
            folder,
        };
        list(sysfs.join("class/infiniband"))
            .into_iter()
            .map(device)
            .collect()
    }
}

impl Port {
    fn read((number, folder): &(String, PathBuf)) -> Option<Self> {
        let gid = |(index, _): (String, PathBuf)| {
            let address: Ipv6Addr = read(folder, &format!("gids/{index}"))?;
            // Older kernels show an empty entry as a bare link-local prefix.
            (address.to_bits() as u64 != 0).then_some(())?;
            let kind: Option<String> = read(folder, &format!("gid_attrs/types/{index}"));
            Some(Gid {
                index: index.parse().ok()?,
                address: address.to_canonical(),
                is_roce_v2: kind.as_deref() == Some("RoCE v2"),
                interface: read(folder, &format!("gid_attrs/ndevs/{index}")),
            })
        };
        Some(Self {
            number: number.parse().ok()?,
            is_active: read::<String>(folder, "state")?.contains("ACTIVE"),
            is_ethernet: read::<String>(folder, "link_layer")? == "Ethernet",
            gids: list(folder.join("gids"))
                .into_iter()
                .filter_map(gid)
                .collect(),
        })
    }

    /// The GIDs from which a worker can send, each with its address.
    pub fn usable_gids(&self) -> impl Iterator<Item = (&Gid, Ipv4Addr)> {
        self.gids.iter().filter_map(|gid| match gid.address {
            IpAddr::V4(ip) if gid.is_roce_v2 => Some((gid, ip)),
            _ => None,
        })
    }
}

impl Source {
    /// Chooses the RoCEv2 GID whose address is `routed`, the source address of the route to the switch.
    ///
    /// `wanted` narrows that to one device, by name or by index among `devices`, and then any of its
    /// RoCEv2 IPv4 GIDs will do.
    pub fn choose(devices: &[Device], wanted: Option<&str>, routed: Ipv4Addr) -> io::Result<Self> {
        let missing = |text: String| io::Error::new(ErrorKind::NotFound, text);
        let names = |devices: &[Device]| {
            devices
                .iter()
                .map(|d| &*d.name)
                .collect::<Vec<_>>()
                .join(", ")
        };
        if devices.is_empty() {
            return Err(missing("this host has no RDMA device: see `aggswitch doctor`, or use the udp or roce transport".into()));
        }
        let devices = match wanted {
            None => devices,
            Some(wanted) => {
                let named = devices.iter().find(|device| device.name == wanted);
                let device = named.or_else(|| devices.get(wanted.parse::<usize>().ok()?));
                let unknown = || {
                    missing(format!(
                        "there is no RDMA device {wanted:?}: this host has {}",
                        names(devices)
                    ))
                };
                std::slice::from_ref(device.ok_or_else(unknown)?)
            }
        };
        let ports = || {
            devices
                .iter()
                .flat_map(|device| device.ports.iter().map(move |port| (device, port)))
        };
        let best = ports()
            .flat_map(|(device, port)| {
                port.usable_gids()
                    .map(move |(gid, ip)| (device, port, gid, ip))
            })
            .filter(|(.., gid, ip)| gid.index <= 255 && (*ip == routed || wanted.is_some()))
            .min_by_key(|(_, port, _, ip)| (*ip != routed, !port.is_active));
        let down = |device: &Device, port: &Port| {
            let text = format!(
                "port {} of RDMA device {} is down: check its cable, and that its interface is up",
                port.number, device.name
            );
            io::Error::new(ErrorKind::NetworkDown, text)
        };
        match best {
            Some((device, port, gid, ip)) if port.is_active => Ok(Self {
                device: device.name.clone(),
                port: port.number,
                gid_index: gid.index as u8,
                ip,
                interface: gid.interface.clone().unwrap_or_default(),
            }),
            Some((device, port, ..)) => Err(down(device, port)),
            // A port that is down may have lost its GIDs.
            None => Err(match ports().min_by_key(|(_, port)| !port.is_active) {
                Some((device, port)) if !port.is_active => down(device, port),
                _ => missing(format!(
                    "no RoCEv2 GID of {} has {routed}, this host's address toward the switch: give the \
                     device's interface an IPv4 address on the switch's network (`aggswitch doctor` lists the GIDs)",
                    names(devices)
                )),
            }),
        }
    }
}

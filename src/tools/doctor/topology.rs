//! Reads NUMA nodes, PCI devices, NICs, RDMA devices and GPUs from sysfs.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::io::sysfs::{self, list, read};
use crate::io::{ethtool, verbs};

/// Vendors whose display controllers compute; a server's management chip has one that does not.
const GPU_VENDORS: [(u32, &str); 3] = [(0x10de, "NVIDIA"), (0x1002, "AMD"), (0x8086, "Intel")];
/// The offloads that the fast paths use.
const OFFLOADS: [&str; 4] = [
    "tx-udp-segmentation",
    "tx-tcp-segmentation",
    "tx-scatter-gather",
    "rx-gro",
];

/// A host's devices.
#[derive(Debug, Serialize)]
pub struct Topology {
    /// The NUMA nodes.
    pub nodes: Vec<Node>,
    /// Every PCI device, by address.
    pub pci: Vec<PciDevice>,
    /// The network interfaces, but for loopback.
    pub nics: Vec<Nic>,
    /// The RDMA devices.
    pub rdma: Vec<RdmaDevice>,
    /// The GPUs.
    pub gpus: Vec<Gpu>,
}

/// A NUMA node.
#[derive(Debug, Serialize)]
pub struct Node {
    /// Its number.
    pub id: u32,
    /// Its processors, such as `0-15,32-47`.
    pub cpus: String,
    /// Its memory.
    pub memory_bytes: Option<u64>,
}

/// A PCI function.
#[derive(Debug, Serialize)]
pub struct PciDevice {
    /// Its address, such as `0000:3b:00.0`.
    pub address: String,
    /// The root complex and bridges above it, from the top, and then itself.
    pub path: Vec<String>,
    /// Its NUMA node.
    pub node: Option<u32>,
    /// Its class code.
    pub class: u32,
    /// Its vendor's number.
    pub vendor: u32,
    /// The vendor's number for it.
    pub device: u32,
    /// The driver bound to it.
    pub driver: Option<String>,
    /// Its link's speed and width, such as `16.0 GT/s PCIe x16`.
    pub link: Option<String>,
}

/// A network interface.
#[derive(Debug, Serialize)]
pub struct Nic {
    /// Its name.
    pub name: String,
    /// The address of its PCI device.
    pub pci: Option<String>,
    /// Its operational state, such as `up`.
    pub state: String,
    /// Its speed in Mbit/s.
    pub speed_mbit: Option<u32>,
    /// Its MTU.
    pub mtu: u32,
    /// Whether each offload that matters here is on. Sysfs does not tell, so see [`Topology::ask_offloads`].
    pub offloads: BTreeMap<String, bool>,
    /// Its settings, if it is a bridge.
    pub bridge: Option<Bridge>,
}

/// A Linux bridge's settings.
#[derive(Debug, Serialize)]
pub struct Bridge {
    /// Whether it runs the spanning tree protocol.
    pub stp: bool,
    /// Whether it passes frames to iptables whatever the namespace's setting.
    pub calls_iptables: bool,
    /// Its ports.
    pub ports: Vec<String>,
}

/// An RDMA device, and where it is.
#[derive(Debug, Serialize)]
pub struct RdmaDevice {
    /// Its name and ports.
    #[serde(flatten)]
    pub device: verbs::Device,
    /// The address of its PCI device.
    pub pci: Option<String>,
    /// The interface under it, if it is a software device.
    pub parent: Option<String>,
}

/// A GPU.
#[derive(Debug, Serialize)]
pub struct Gpu {
    /// The address of its PCI device.
    pub pci: String,
    /// Who made it.
    pub vendor: &'static str,
    /// The NIC with the shortest path to it.
    pub nearest_nic: Option<Nearest>,
}

/// The NIC nearest to a GPU.
#[derive(Debug, Serialize)]
pub struct Nearest {
    /// Its name.
    pub name: String,
    /// What the two share, such as `same PCIe switch`.
    pub distance: &'static str,
}

impl Topology {
    /// Reads the sysfs that is mounted, or copied, at `root`.
    pub fn read(root: &Path) -> Self {
        let pci: Vec<_> = list(root.join("bus/pci/devices"))
            .into_iter()
            .map(pci_device)
            .collect();
        // A virtio NIC's `device` is a child of the PCI function.
        let pci_above = |folder: &Path| {
            let device = folder.join("device").canonicalize().ok()?;
            let mut names = device.ancestors().map(sysfs::name);
            names.find(|name| pci.iter().any(|device| device.address == *name))
        };
        let interfaces = list(root.join("class/net"))
            .into_iter()
            .filter(|(name, _)| name != "lo");
        let nics = interfaces.filter_map(|(name, folder)| nic(name, &folder, pci_above(&folder)));
        let rdma = verbs::Device::list(root)
            .into_iter()
            .map(|device| RdmaDevice {
                pci: pci_above(&device.folder),
                parent: read(&device.folder, "parent"),
                device,
            });
        let mut topology = Self {
            nodes: list(root.join("devices/system/node"))
                .into_iter()
                .filter_map(node)
                .collect(),
            nics: nics.collect(),
            rdma: rdma.collect(),
            gpus: Vec::new(),
            pci,
        };
        topology.pci.sort_by(|a, b| a.address.cmp(&b.address));
        topology.gpus = topology
            .pci
            .iter()
            .filter_map(|device| topology.gpu(device))
            .collect();
        topology
    }

    /// Asks the running kernel for each NIC's offloads.
    pub fn ask_offloads(&mut self) {
        for nic in &mut self.nics {
            nic.offloads = ethtool::offloads(&nic.name).unwrap_or_default();
            nic.offloads.retain(|name, _| OFFLOADS.contains(&&**name));
        }
    }

    fn gpu(&self, gpu: &PciDevice) -> Option<Gpu> {
        const DISTANCES: [&str; 4] = [
            "same PCIe switch",
            "same root complex",
            "same NUMA node",
            "other NUMA node",
        ];
        let is_display_or_accelerator = matches!(gpu.class >> 16, 0x03 | 0x12);
        let vendor = GPU_VENDORS
            .iter()
            .find(|(id, _)| is_display_or_accelerator && *id == gpu.vendor)?;
        let candidates = self.nics.iter().filter_map(|nic| {
            let card = self
                .pci
                .iter()
                .find(|device| Some(&device.address) == nic.pci.as_ref())?;
            let shared = card
                .path
                .iter()
                .zip(&gpu.path)
                .take_while(|(a, b)| a == b)
                .count();
            let distance = match shared {
                2.. => 0,
                1 => 1,
                0 if card.node == gpu.node => 2,
                0 => 3,
            };
            let has_rdma = self.rdma.iter().any(|rdma| rdma.pci == nic.pci);
            Some((
                distance,
                Reverse((shared, has_rdma, nic.speed_mbit)),
                &nic.name,
            ))
        });
        let nearest_nic = candidates.min().map(|(distance, _, name)| Nearest {
            name: name.clone(),
            distance: DISTANCES[distance],
        });
        Some(Gpu {
            pci: gpu.address.clone(),
            vendor: vendor.1,
            nearest_nic,
        })
    }
}

fn node((name, folder): (String, PathBuf)) -> Option<Node> {
    let memory_kib = read::<String>(&folder, "meminfo").and_then(|text| {
        let (_, rest) = text.split_once("MemTotal:")?;
        rest.split_whitespace().next()?.parse::<u64>().ok()
    });
    Some(Node {
        id: name.strip_prefix("node")?.parse().ok()?,
        cpus: read(&folder, "cpulist").unwrap_or_default(),
        memory_bytes: memory_kib.map(|kib| kib.saturating_mul(1024)),
    })
}

fn pci_device((address, link): (String, PathBuf)) -> PciDevice {
    let folder = link.canonicalize().unwrap_or(link);
    let hex = |attribute| {
        let text: String = read(&folder, attribute)?;
        u32::from_str_radix(text.strip_prefix("0x")?, 16).ok()
    };
    // Root complexes (pci0000:3a) and functions (0000:3b:00.0) are the folders with a colon.
    let above = folder
        .ancestors()
        .map(sysfs::name)
        .take_while(|name| name.contains(':'));
    let mut path: Vec<_> = above.collect();
    path.reverse();
    let speed =
        read::<String>(&folder, "current_link_speed").filter(|speed| speed.contains("GT/s"));
    let width: Option<u8> = read(&folder, "current_link_width");
    PciDevice {
        address,
        path,
        node: read(&folder, "numa_node"),
        class: hex("class").unwrap_or(0),
        vendor: hex("vendor").unwrap_or(0),
        device: hex("device").unwrap_or(0),
        driver: folder
            .join("driver")
            .read_link()
            .ok()
            .map(|driver| sysfs::name(&driver)),
        link: speed
            .zip(width)
            .map(|(speed, width)| format!("{speed} x{width}")),
    }
}

fn nic(name: String, folder: &Path, pci: Option<String>) -> Option<Nic> {
    let bridge = read::<u8>(folder, "bridge/stp_state").map(|stp| Bridge {
        stp: stp != 0,
        calls_iptables: read(folder, "bridge/nf_call_iptables") == Some(1),
        ports: list(folder.join("brif"))
            .into_iter()
            .map(|(port, _)| port)
            .collect(),
    });
    Some(Nic {
        name,
        pci,
        state: read(folder, "operstate").unwrap_or_else(|| "unknown".into()),
        speed_mbit: read(folder, "speed"),
        mtu: read(folder, "mtu")?,
        offloads: BTreeMap::new(),
        bridge,
    })
}

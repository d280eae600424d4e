//! Draws a topology as a tree. Of the PCI devices it shows NICs, GPUs and the bridges above them.

use super::topology::{Nic, PciDevice, RdmaDevice, Topology};

struct Branch {
    label: String,
    children: Vec<Branch>,
}

impl Branch {
    fn new(label: String, children: impl IntoIterator<Item = Self>) -> Self {
        Self {
            label,
            children: children.into_iter().collect(),
        }
    }

    /// The child with this label, which is added if there is none.
    fn child(&mut self, label: String) -> &mut Self {
        let found = self.children.iter().position(|child| child.label == label);
        let index = found.unwrap_or_else(|| {
            self.children.push(Self::new(label, []));
            self.children.len() - 1
        });
        &mut self.children[index]
    }

    fn draw(&self, first: &str, rest: &str, lines: &mut Vec<String>) {
        lines.push(format!("{first}{}", self.label));
        for (index, child) in self.children.iter().enumerate() {
            let is_last = index + 1 == self.children.len();
            let (fork, stem) = if is_last {
                ("└─ ", "   ")
            } else {
                ("├─ ", "│  ")
            };
            child.draw(&format!("{rest}{fork}"), &format!("{rest}{stem}"), lines);
        }
    }
}

pub(super) fn lines(topology: &Topology) -> Vec<String> {
    let nodes = topology.nodes.iter().map(|node| {
        let memory = node
            .memory_bytes
            .map(|bytes| format!(", {:.1} GiB", bytes as f64 / f64::from(1 << 30)));
        let label = format!(
            "NUMA node {}: CPUs {}{}",
            node.id,
            node.cpus,
            memory.unwrap_or_default()
        );
        Branch::new(label, [])
    });
    let mut host = Branch::new("host".into(), nodes);
    for device in &topology.pci {
        let contents = on(topology, Some(&device.address));
        let is_network_card = device.class >> 16 == 0x02;
        if contents.is_empty() && !is_network_card {
            continue;
        }
        // Firmware often names no node on a machine that has only one.
        let only = (topology.nodes.len() == 1).then_some(0);
        let node = topology
            .nodes
            .iter()
            .position(|node| Some(node.id) == device.node);
        let mut branch = match node.or(only) {
            Some(index) => &mut host.children[index],
            None => &mut host,
        };
        for step in &device.path {
            let known = topology.pci.iter().find(|device| device.address == *step);
            branch = branch.child(known.map_or_else(|| step.clone(), pci_label));
        }
        branch.children.extend(contents);
    }
    let others = on(topology, None);
    if !others.is_empty() {
        host.children.push(Branch::new("not on PCI".into(), others));
    }
    let mut lines = Vec::new();
    host.draw("", "", &mut lines);
    lines
}

/// What is on the PCI device at `address`.
fn on(topology: &Topology, address: Option<&String>) -> Vec<Branch> {
    let nics = topology
        .nics
        .iter()
        .filter(|nic| nic.pci.as_ref() == address);
    let rdma = topology
        .rdma
        .iter()
        .filter(|rdma| rdma.pci.as_ref() == address);
    let gpus = topology
        .gpus
        .iter()
        .filter(|gpu| Some(&gpu.pci) == address)
        .map(|gpu| {
            let nearest = gpu
                .nearest_nic
                .as_ref()
                .map(|nic| format!(": nearest NIC {} ({})", nic.name, nic.distance));
            Branch::new(
                format!("{} GPU{}", gpu.vendor, nearest.unwrap_or_default()),
                [],
            )
        });
    nics.map(nic_branch)
        .chain(rdma.map(rdma_branch))
        .chain(gpus)
        .collect()
}

fn pci_label(device: &PciDevice) -> String {
    const PCI_BRIDGE: u32 = 0x0604;
    if device.class >> 8 == PCI_BRIDGE {
        return format!("{} bridge", device.address);
    }
    let driver = device.driver.as_deref().unwrap_or("no driver");
    let link = device
        .link
        .as_ref()
        .map(|link| format!(", {link}"))
        .unwrap_or_default();
    format!(
        "{} [{:04x}:{:04x}] {driver}{link}",
        device.address, device.vendor, device.device
    )
}

fn nic_branch(nic: &Nic) -> Branch {
    let mut facts = vec![nic.state.clone()];
    facts.extend(
        nic.speed_mbit
            .map(|mbit| format!("{} Gbit/s", f64::from(mbit) / 1000.0)),
    );
    facts.push(format!("MTU {}", nic.mtu));
    facts.extend(
        nic.bridge
            .iter()
            .map(|bridge| format!("ports [{}]", bridge.ports.join(" "))),
    );
    let kind = if nic.bridge.is_some() {
        "bridge"
    } else {
        "NIC"
    };
    let offloads = [("on", true), ("off", false)]
        .into_iter()
        .filter_map(|(word, state)| {
            let names: Vec<_> = nic
                .offloads
                .iter()
                .filter(|(_, on)| **on == state)
                .map(|(name, _)| &**name)
                .collect();
            (!names.is_empty()).then(|| Branch::new(format!("{word}: {}", names.join(", ")), []))
        });
    Branch::new(
        format!("{kind} {}: {}", nic.name, facts.join(", ")),
        offloads,
    )
}

fn rdma_branch(rdma: &RdmaDevice) -> Branch {
    let ports = rdma.device.ports.iter().map(|port| {
        let gids = port.gids.iter().map(|gid| {
            let kind = match (port.is_ethernet, gid.is_roce_v2) {
                (false, _) => "",
                (true, false) => ", RoCEv1",
                (true, true) => ", RoCEv2",
            };
            let interface = gid
                .interface
                .as_ref()
                .map(|name| format!(", {name}"))
                .unwrap_or_default();
            Branch::new(
                format!("GID {}: {}{kind}{interface}", gid.index, gid.address),
                [],
            )
        });
        let state = if port.is_active { "active" } else { "down" };
        let layer = if port.is_ethernet {
            "Ethernet"
        } else {
            "InfiniBand"
        };
        Branch::new(format!("port {}: {state}, {layer}", port.number), gids)
    });
    let parent = rdma
        .parent
        .as_ref()
        .map(|name| format!(", in software on {name}"))
        .unwrap_or_default();
    Branch::new(format!("RDMA device {}{parent}", rdma.device.name), ports)
}

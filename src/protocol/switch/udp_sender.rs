//! The UDP sender: wraps a payload as a plain UDP frame.

use super::{Egress, Settings, WorkerId};
use crate::protocol::wire::{Batch, Envelope, Host, Transmit};

/// The way back to a worker's UDP socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct UdpPath {
    /// The worker's addresses.
    pub host: Host,
    /// The 802.1Q tag of its frames.
    pub vlan: Option<u16>,
    /// Its port.
    pub worker_port: u16,
    /// The switch's port.
    pub switch_port: u16,
}

impl UdpPath {
    /// The way back to whoever sent `envelope`.
    pub(super) fn back(envelope: &Envelope) -> Self {
        Self {
            host: envelope.source(),
            vlan: envelope.ethernet.vlan,
            worker_port: envelope.udp.source_port.get(),
            switch_port: envelope.udp.destination_port.get(),
        }
    }
}

/// Sends one frame, with ID 0, no flags and no UDP checksum, that holds `header` and then `body`.
pub(super) fn send(
    settings: &Settings,
    (to, path): (WorkerId, &UdpPath),
    header: &[u8],
    body: &[u8],
    out: &mut impl Egress,
) {
    let mut envelope = Envelope::new(settings.host, path.switch_port, path.host, path.worker_port);
    envelope.ethernet.vlan = path.vlan;
    envelope.ip.diffserv = settings.fabric.dscp << 2;
    let mut batch = Batch::default();
    batch.begin(header.len() + body.len());
    batch.copy(header);
    batch.refer(body);
    out.transmit(Some(to), Transmit::Frames(&envelope, &batch));
}

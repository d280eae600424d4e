//! A native worker's link over an RDMA device: one UC queue pair, and single-packet messages, since
//! losing part of a longer one can wedge rxe.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::BorrowedFd;

use crate::client::link::Link;
use crate::io::netlink::Interface;
use crate::io::sysfs;
use crate::io::verbs::{Arrival, Device, Endpoint, Peer, Shape, Source, Target};
use crate::protocol::rdma_sender::QueuePair;
use crate::protocol::rdma_sender::RoceTarget;
use crate::protocol::wire::Hashed;
use crate::protocol::wire::native::{MIN_MESSAGE, Outgoing};
use crate::protocol::wire::roce::Fabric;
use crate::protocol::wire::roce::{PATH_MTUS, Psn, Qpn};

/// The bytes in the ring that the switch writes to. The window takes up to half, which leaves receives
/// for duplicates and reports.
const RING: usize = 1 << 20;
/// How many writes may be with the device at once.
const SENDS: usize = 64;

/// A link over libibverbs.
pub struct VerbsLink {
    endpoint: Endpoint,
    target: RoceTarget,
    arrivals: Vec<Arrival>,
    message: Vec<u8>,
}

impl VerbsLink {
    /// A link to the queue pair `qpn` of the switch at `switch`, through `device` or else the device
    /// on the route to it.
    pub fn open(
        device: Option<&str>,
        (switch, qpn): (Ipv4Addr, Qpn),
        fabric: Fabric,
        source_port: Option<u16>,
    ) -> io::Result<Self> {
        let devices = Device::list(sysfs::ROOT.as_ref());
        let source = Source::choose(&devices, device, Interface::toward(switch)?.source)?;
        let path_mtu = Endpoint::path_mtu(&source)?;
        if path_mtu < MIN_MESSAGE {
            return Err(io::Error::other(format!(
                "the path MTU of {} is {path_mtu}, too small for {MIN_MESSAGE}-byte messages: raise the MTU of {}",
                source.device, source.interface
            )));
        }
        let shape = Shape {
            queue_pairs: 1,
            message_size: path_mtu,
            sends: SENDS,
            receives: RING / path_mtu,
            landing_address: 0,
            landing_len: RING,
        };
        let mut endpoint = Endpoint::open(source, shape)?;
        let psn = Psn::wrapping(getrandom::u32().map_err(io::Error::other)?);
        endpoint.connect(
            0,
            Peer {
                ip: switch,
                qpn,
                psn,
                path_mtu,
                fabric,
                source_port,
            },
        )?;
        let target = RoceTarget {
            queue_pair: QueuePair {
                qpn: endpoint.qpn(0),
                psn,
                source_port,
            },
            rkey: endpoint.rkey(),
            address: shape.landing_address,
            entries: shape.receives as u32,
            stride: path_mtu as u32,
        };
        Ok(Self {
            endpoint,
            target,
            arrivals: Vec::new(),
            message: vec![0; path_mtu],
        })
    }
}

impl Link for VerbsLink {
    fn sizes(&self) -> Vec<usize> {
        let fits = |size: &usize| (MIN_MESSAGE..=self.message.len()).contains(size);
        PATH_MTUS.into_iter().filter(fits).collect()
    }

    fn capacity(&self, _size: usize) -> usize {
        self.target.entries as usize / 2
    }

    fn target(&self) -> Option<RoceTarget> {
        Some(self.target)
    }

    /// A device sends packet by packet.
    fn set_batches(&mut self, _batches: bool) {}

    fn send(&mut self, messages: &[Outgoing<'_>]) -> io::Result<()> {
        // The switch finds all that it needs inside the message.
        let mut messages = messages.iter();
        messages.try_for_each(|message| self.endpoint.write(0, Target::default(), message.parts()))
    }

    fn receive(&mut self, each: &mut dyn FnMut(Hashed<'_>)) -> io::Result<bool> {
        self.endpoint.poll(&mut self.arrivals)?;
        let any = !self.arrivals.is_empty();
        for arrival in self.arrivals.drain(..) {
            let entry = u32::from_be_bytes(arrival.immediate);
            if entry < self.target.entries
                && let Some(message) = self.message.get_mut(..arrival.len)
            {
                // A late write can change the entry at any time, so it is the copy that is checked.
                self.endpoint
                    .read((entry * self.target.stride) as usize, message);
                each(Hashed::new(message));
            }
        }
        Ok(any)
    }

    fn prepare_to_wait(&mut self) -> io::Result<Option<BorrowedFd<'_>>> {
        self.endpoint.prepare_to_wait(&mut self.arrivals)
    }

    fn refusal(&self) -> Option<&io::Error> {
        self.endpoint.fault()
    }
}

//! One UC queue pair: its states, and its work requests.

use std::ffi::c_int;
use std::io;
use std::net::Ipv4Addr;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use zerocopy::FromZeros;

use super::context::{Completions, Context, Owned, check};
use super::ffi;
use crate::protocol::wire::roce::Fabric;
use crate::protocol::wire::roce::{Psn, Qpn};

/// The far end of a queue pair, and the path to it.
#[derive(Clone, Copy, Debug)]
pub struct Peer {
    /// The switch's address.
    pub ip: Ipv4Addr,
    /// The switch's queue pair.
    pub qpn: Qpn,
    /// The first PSN, in both directions.
    pub psn: Psn,
    /// The payload of a full packet: a power of two from 256 to 4,096.
    pub path_mtu: usize,
    /// The P_Key and DSCP.
    pub fabric: Fabric,
    /// The UDP source port, from 0xc000 up, on devices that derive it from the flow label.
    pub source_port: Option<u16>,
}

/// Where a write goes, and what it tells the receiver.
#[derive(Clone, Copy, Debug, Default)]
pub struct Target {
    /// The RETH's address.
    pub address: u64,
    /// The RETH's key.
    pub rkey: u32,
    /// The immediate, as on the wire.
    pub immediate: [u8; 4],
}

pub(super) struct QueuePair {
    handle: Owned<ffi::QueuePair>,
    context: Arc<Context>,
    /// The far end, with the PSN of the next packet to send.
    pub peer: Option<Peer>,
}

impl QueuePair {
    /// Makes a queue pair, which must be dropped before `completions`.
    pub fn new(
        context: &Arc<Context>,
        completions: [&Completions; 2],
        depths: [usize; 2],
    ) -> io::Result<Self> {
        let mut attributes = ffi::InitAttributes {
            qp_context: null_mut(),
            send_cq: completions[0].handle.raw(),
            recv_cq: completions[1].handle.raw(),
            srq: null_mut(),
            cap: ffi::Capacities {
                max_send_wr: depths[0] as u32,
                max_recv_wr: depths[1] as u32,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: 0,
            },
            qp_type: ffi::QPT_UC,
            sq_sig_all: 0,
        };
        let library = context.library;
        // SAFETY: the domain and both completion queues are live.
        let made = unsafe {
            Owned::new(
                (library.create_qp)(context.domain.raw(), &mut attributes),
                library.destroy_qp,
            )
        };
        Ok(Self {
            handle: context.named("ibv_create_qp", made)?,
            context: Arc::clone(context),
            peer: None,
        })
    }

    pub fn number(&self) -> u32 {
        self.handle.get().qp_num
    }

    /// Goes from any state through RESET, INIT and RTR to RTS.
    pub fn connect(&mut self, peer: Peer) -> io::Result<()> {
        self.peer = Some(peer);
        self.reset()?;
        let source = &self.context.source;
        let mut to = ffi::Attributes::new_zeroed();
        to.port_num = source.port;
        to.pkey_index = self.context.pkey_index(peer.fabric.partition_key)?;
        to.qp_access_flags = ffi::ACCESS_REMOTE_WRITE;
        let mask = ffi::QP_PORT | ffi::QP_PKEY_INDEX | ffi::QP_ACCESS_FLAGS;
        self.modify("INIT", ffi::QPS_INIT, &mut to, mask)?;

        to.path_mtu = (peer.path_mtu / 128).ilog2();
        to.dest_qp_num = peer.qpn.get();
        to.rq_psn = peer.psn.get();
        to.ah_attr.is_global = 1;
        to.ah_attr.port_num = source.port;
        to.ah_attr.grh = ffi::GlobalRoute {
            dgid: peer.ip.to_ipv6_mapped().octets(),
            // The kernel's rdma_flow_label_to_udp_sport turns this back into the port.
            flow_label: peer.source_port.map_or(0, |port| u32::from(port & 0x3fff)),
            sgid_index: source.gid_index,
            hop_limit: 64,
            traffic_class: peer.fabric.diffserv(),
        };
        let mask = ffi::QP_AV | ffi::QP_PATH_MTU | ffi::QP_DEST_QPN | ffi::QP_RQ_PSN;
        self.modify("RTR", ffi::QPS_RTR, &mut to, mask)?;

        to.sq_psn = peer.psn.get();
        self.modify("RTS", ffi::QPS_RTS, &mut to, ffi::QP_SQ_PSN)
    }

    /// Stops the queue pair and discards its work requests.
    pub fn reset(&self) -> io::Result<()> {
        self.modify(
            "RESET",
            ffi::QPS_RESET,
            &mut ffi::Attributes::new_zeroed(),
            0,
        )
    }

    /// Posts a write with immediate of the registered bytes in `from`.
    pub fn post_write(&mut self, id: u64, from: ffi::Gather, target: Target) -> io::Result<()> {
        let request = ffi::Send {
            wr_id: id,
            next: null(),
            sg_list: &from,
            num_sge: 1,
            opcode: ffi::WR_RDMA_WRITE_WITH_IMM,
            send_flags: ffi::SEND_SIGNALED,
            imm_data: target.immediate,
            remote_addr: target.address,
            rkey: target.rkey,
            other_opcodes: [0; 19],
        };
        if let Some(peer) = &mut self.peer {
            let packets = from.length.div_ceil(peer.path_mtu as u32).max(1);
            peer.psn = Psn::wrapping(peer.psn.get() + packets);
        }
        let post = self.context.handle.get().post_send;
        // SAFETY: the call copies the request, and the device checks `from` against its key.
        let code = unsafe { post(self.handle.raw(), &request, &mut null_mut()) };
        self.context.named("ibv_post_send", check(code))
    }

    /// Posts a receive with no buffer, which a write with immediate will use up.
    pub fn post_receive(&self, id: u64) -> io::Result<()> {
        let request = ffi::Receive {
            wr_id: id,
            next: null(),
            sg_list: null(),
            num_sge: 0,
        };
        let post = self.context.handle.get().post_recv;
        // SAFETY: the call copies the request, which names no memory.
        let code = unsafe { post(self.handle.raw(), &request, &mut null_mut()) };
        self.context.named("ibv_post_recv", check(code))
    }

    fn modify(
        &self,
        name: &str,
        state: u32,
        to: &mut ffi::Attributes,
        mask: c_int,
    ) -> io::Result<()> {
        to.qp_state = state;
        // SAFETY: the queue pair is live, and the call only reads `to`.
        let code = unsafe {
            (self.context.library.modify_qp)(self.handle.raw(), to, mask | ffi::QP_STATE)
        };
        self.context
            .named(&format!("ibv_modify_qp to {name}"), check(code))
    }
}

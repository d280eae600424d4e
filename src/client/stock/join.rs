//! A stock worker's join, with the calls in upstream's order.

use tonic::Status;
use tonic::transport::Channel;

use crate::io::control::stock::proto::session_client::SessionClient;
use crate::io::control::stock::proto::sync_client::SyncClient;
use crate::io::control::stock::proto::{
    BarrierRequest, BroadcastRequest, RdmaSessionRequest, UdpSessionRequest,
};
use crate::io::control::stock::{host, mac_number};
use crate::protocol::wire::roce::{Psn, Qpn};
use crate::protocol::wire::switchml::{StockSpec, StockTransport};
use crate::protocol::wire::{Host, Rank, switchml};

/// A join that has begun.
pub struct Joining {
    channel: Channel,
    spec: StockSpec,
    rank: Rank,
}

impl Joining {
    /// Prepares to join as `rank` of a job of `spec`.
    pub fn new(channel: Channel, spec: StockSpec, rank: Rank) -> Self {
        Self {
            channel,
            spec,
            rank,
        }
    }

    /// Registers the worker at `here`. Gives the switch's addresses, and for each of `qpns` the switch's
    /// queue pair and the first PSN. A [`barrier`](Self::barrier) must follow.
    pub async fn register(
        &self,
        here: Host,
        (rkey, qpns): (u32, Vec<Qpn>),
    ) -> Result<(Host, Vec<(Qpn, Psn)>), Status> {
        let (rank, num_workers) = (self.rank.into(), self.spec.workers as u32);
        let announcement = BroadcastRequest {
            value: fastrand::u64(..),
            rank,
            num_workers,
            root: 0,
        };
        let session_id = SyncClient::new(self.channel.clone())
            .broadcast(announcement)
            .await?
            .into_inner()
            .value;
        // Rank 0's session clears the switch, so the others wait for it.
        if rank != 0 {
            self.barrier().await?;
        }

        let mut session = SessionClient::new(self.channel.clone());
        let (mac, ipv4) = (mac_number(here.mac), here.ip.to_bits());
        let packet_size =
            switchml::packet_size_code(self.spec.packet_size).map_or(-1, |code| code as i32);
        let psns: Vec<_> = qpns
            .iter()
            .map(|_| Psn::wrapping(fastrand::u32(..)))
            .collect();
        let (switch, theirs) = match self.spec.transport {
            StockTransport::Udp => {
                let request = UdpSessionRequest {
                    session_id,
                    rank,
                    num_workers,
                    mac,
                    ipv4,
                    packet_size,
                };
                let response = session.udp_session(request).await?.into_inner();
                (host(response.mac, response.ipv4), Vec::new())
            }
            StockTransport::Roce { message_size } => {
                let request = RdmaSessionRequest {
                    session_id: session_id as u32,
                    rank,
                    num_workers,
                    mac,
                    ipv4,
                    rkey,
                    packet_size,
                    message_size: message_size as u32,
                    qpns: qpns.iter().map(|qpn| qpn.get()).collect(),
                    psns: psns.iter().map(|psn| psn.get()).collect(),
                };
                let response = session.rdma_session(request).await?.into_inner();
                (host(response.mac, response.ipv4), response.qpns)
            }
        };
        // Upstream's controller reports an error as a response of zeros.
        if switch.ip.is_unspecified() || theirs.len() != qpns.len() {
            return Err(Status::failed_precondition(
                "its controller gave no reason: see that program's log",
            ));
        }
        if rank == 0 {
            self.barrier().await?;
        }
        Ok((
            switch,
            theirs.into_iter().map(Qpn::wrapping).zip(psns).collect(),
        ))
    }

    /// Waits for every rank.
    pub async fn barrier(&self) -> Result<(), Status> {
        let request = BarrierRequest {
            num_workers: self.spec.workers as u32,
        };
        SyncClient::new(self.channel.clone())
            .barrier(request)
            .await
            .map(drop)
    }
}

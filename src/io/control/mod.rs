//! What both ends of the control plane share: its messages, its secrets and its connections.

mod secret;
pub mod stock;
mod version;

use std::io;
use std::net::{SocketAddr, SocketAddrV4, ToSocketAddrs};
use std::time::Duration;

use hyper_util::rt::TokioIo;
use tokio::net::TcpSocket;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Status};

pub use self::secret::{Secret, TOKEN_ENTRY};
use crate::io::Explain;
use crate::io::fork::Unshared;
use crate::protocol::wire::Rank;
use crate::protocol::wire::native::DEFAULT_PORT;

/// The messages of `proto/aggswitch.proto` and `proto/admin.proto`.
#[allow(missing_docs, clippy::all)]
pub mod proto {
    tonic::include_proto!("aggswitch.v1");
}

/// How long either end of a control stream may be silent before it counts as dead.
pub const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(30);
/// How often each end says that it is alive.
pub const HEARTBEAT: Duration = Duration::from_secs(1);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

impl proto::Ended {
    /// The end of a job, by this rank or else by a switch.
    pub fn by(culprit: Option<Rank>, reason: impl Into<String>) -> Self {
        Self {
            rank: culprit.map(u32::from),
            reason: reason.into(),
            mismatch: Vec::new(),
        }
    }
}

/// A runtime for the calling thread alone.
pub fn runtime() -> io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
}

/// The IPv4 address of "HOST:PORT", or of "HOST" at the default port.
pub fn resolve(switch: &str) -> io::Result<SocketAddrV4> {
    let addresses = match switch.contains(':') {
        true => switch.to_socket_addrs(),
        false => (switch, DEFAULT_PORT).to_socket_addrs(),
    };
    let ipv4 = addresses
        .explain(format_args!("finding the switch {switch:?}"))?
        .find_map(|address| match address {
            SocketAddr::V4(address) => Some(address),
            SocketAddr::V6(_) => None,
        });
    ipv4.ok_or_else(|| io::Error::other(format!("the switch {switch:?} has no IPv4 address")))
}

/// A socket for a switch, made in the calling thread's network namespace for any thread to connect.
#[derive(Debug)]
pub struct Dial(TcpSocket, SocketAddrV4);

impl Dial {
    /// One for the switch at `address`.
    pub fn new(address: SocketAddrV4) -> io::Result<Self> {
        Ok(Self(TcpSocket::new_v4()?, address))
    }

    /// A channel to the switch. It does not reconnect, and forked children do not share it.
    pub async fn connect(self) -> io::Result<Channel> {
        let Self(socket, address) = self;
        let stream = tokio::time::timeout(CONNECT_TIMEOUT, socket.connect(address.into())).await;
        let stream = stream.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()));
        let stream = stream.explain(format_args!(
            "no switch answers at {address} (`aggswitch run` starts one)"
        ))?;
        stream.set_nodelay(true)?;
        let mut stream = Some(TokioIo::new(Unshared::new(stream)));
        let connector = tower::service_fn(move |_| {
            std::future::ready(stream.take().ok_or("the connection closed"))
        });
        let endpoint =
            Endpoint::from_shared(format!("http://{address}")).map_err(io::Error::other)?;
        (endpoint.connect_with_connector(connector).await).map_err(io::Error::other)
    }
}

/// Whether the switch itself chose this status, as against the connection failing.
pub fn is_refusal(status: &Status) -> bool {
    use Code::*;
    let ours = [
        InvalidArgument,
        AlreadyExists,
        PermissionDenied,
        ResourceExhausted,
        FailedPrecondition,
        OutOfRange,
        Unauthenticated,
    ];
    ours.contains(&status.code())
}

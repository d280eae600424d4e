//! A client's end of the control plane: connecting, and holding a worker's stream open.

use std::io;
use std::net::{SocketAddr, SocketAddrV4, ToSocketAddrs};
use std::time::Duration;

use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::time::error::Elapsed;
use tokio::time::{Instant, MissedTickBehavior};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Status};

use super::proto::jobs_client::JobsClient;
use super::proto::{Heartbeat, WorkerEvent, switch_event, worker_event};
use super::{HEARTBEAT, HEARTBEAT_TIMEOUT, Secret};
use crate::port::Explain;
use crate::port::fork::Unshared;
use crate::switch::DEFAULT_PORT;
use crate::text::printable;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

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

/// A channel to the switch at `address`. It does not reconnect, and forked children do not share it.
pub async fn connect(address: SocketAddrV4) -> io::Result<Channel> {
    let stream = tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await;
    let stream = stream.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()));
    let stream = stream.explain(format_args!(
        "no switch answers at {address} (`aggswitch run` starts one)"
    ))?;
    stream.set_nodelay(true)?;
    let mut stream = Some(TokioIo::new(Unshared::new(stream)));
    let connector = tower::service_fn(move |_| {
        std::future::ready(stream.take().ok_or("the connection closed"))
    });
    let endpoint = Endpoint::from_shared(format!("http://{address}")).map_err(io::Error::other)?;
    endpoint
        .connect_with_connector(connector)
        .await
        .map_err(io::Error::other)
}

/// How a worker's stream ended.
#[derive(Clone, Debug)]
pub enum Closed {
    /// The switch would not have the worker, for this reason.
    Refused(String),
    /// The switch cannot be reached, or has died.
    Lost(String),
}

/// Holds a worker's stream to `address` open: sends what comes from `outgoing`, and heartbeats, and
/// gives `incoming` what the switch says.
pub async fn hold(
    address: SocketAddrV4,
    token: Option<Secret>,
    outgoing: mpsc::UnboundedReceiver<worker_event::Event>,
    mut incoming: impl FnMut(switch_event::Event),
) -> Closed {
    let mut client = match connect(address).await {
        Ok(channel) => JobsClient::new(channel),
        Err(error) => return Closed::Lost(error.to_string()),
    };
    let mut ticks = tokio::time::interval_at(Instant::now() + HEARTBEAT, HEARTBEAT);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let heartbeats = tokio_stream::wrappers::IntervalStream::new(ticks)
        .map(|_| worker_event::Event::Heartbeat(Heartbeat::default()));
    let events = UnboundedReceiverStream::new(outgoing).merge(heartbeats);
    let request = Secret::request(
        token.as_ref(),
        events.map(|event| WorkerEvent { event: Some(event) }),
    );

    let lost = |how: &str| Closed::Lost(format!("the switch at {address} {how}"));
    let silent = || {
        lost(&format!(
            "sent no heartbeat for {HEARTBEAT_TIMEOUT:?}: it is stopped, or cut off"
        ))
    };
    let mut stream = match patiently(client.join(request)).await {
        Ok(Ok(response)) => response.into_inner(),
        Ok(Err(status)) if is_refusal(&status) => {
            return Closed::Refused(printable(status.message()));
        }
        Ok(Err(status)) => {
            return lost(&format!(
                "does not answer as aggswitch does: {}",
                printable(status.message())
            ));
        }
        Err(_) => return silent(),
    };
    loop {
        match patiently(stream.message()).await {
            Ok(Ok(Some(event))) => event.event.into_iter().for_each(&mut incoming),
            Ok(_) => return lost("died: its connection closed"),
            Err(_) => return silent(),
        }
    }
}

/// Waits for `reply` for [`HEARTBEAT_TIMEOUT`], not counting any time for which this process is stopped.
async fn patiently<T>(reply: impl Future<Output = T>) -> Result<T, Elapsed> {
    let mut reply = std::pin::pin!(reply);
    let mut waited = Duration::ZERO;
    loop {
        waited += 2 * HEARTBEAT;
        match tokio::time::timeout(2 * HEARTBEAT, &mut reply).await {
            Err(_) if waited < HEARTBEAT_TIMEOUT => {}
            outcome => return outcome,
        }
    }
}

/// Whether the switch itself chose this status, as against the connection failing.
pub(super) fn is_refusal(status: &Status) -> bool {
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

//! Holds a worker's control stream open.

use std::net::SocketAddrV4;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::error::Elapsed;
use tokio::time::{Instant, MissedTickBehavior};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::Channel;

use crate::io::control::proto::jobs_client::JobsClient;
use crate::io::control::proto::{Heartbeat, WorkerEvent, switch_event, worker_event};
use crate::io::control::{HEARTBEAT, HEARTBEAT_TIMEOUT, Secret, is_refusal};
use crate::protocol::text::printable;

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
    (channel, address): (Channel, SocketAddrV4),
    token: Option<Secret>,
    outgoing: mpsc::UnboundedReceiver<worker_event::Event>,
    mut incoming: impl FnMut(switch_event::Event),
) -> Closed {
    let mut client = JobsClient::new(channel);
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

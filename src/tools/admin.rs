//! An operator's end of the control plane.

use std::io;
use std::net::SocketAddrV4;
use std::path::Path;
use std::time::Duration;

use tokio::runtime::Runtime;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::Channel;
use tonic::{Response, Status};

use crate::io::Explain;
use crate::io::control::proto::admin_client::AdminClient;
use crate::io::control::proto::{CaptureRequest, FaultRules, FaultsRequest, StatusRequest};
use crate::io::control::{self, Secret};
use crate::io::pcap::Writer;
use crate::protocol::text::printable;
use crate::server::FaultRule;
use crate::server::status::SwitchStatus;

/// How long a switch may take to answer.
const PATIENCE: Duration = Duration::from_secs(15);

/// A switch's administration. Its calls block, and each has a connection of its own.
pub struct Admin {
    address: SocketAddrV4,
    token: Option<Secret>,
    runtime: Runtime,
}

/// What a capture came to.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub struct CaptureTotals {
    /// The frames in the file.
    pub frames: u64,
    /// The frames that the switch left out, because they came faster than they were taken.
    pub lost: u64,
}

impl Admin {
    /// That of the switch at `address`.
    pub fn connect(address: SocketAddrV4, token: Option<Secret>) -> io::Result<Self> {
        Ok(Self {
            address,
            token,
            runtime: crate::io::control::runtime()?,
        })
    }

    fn client(&self) -> io::Result<AdminClient<Channel>> {
        let channel = self
            .runtime
            .block_on(control::Dial::new(self.address)?.connect())?;
        Ok(AdminClient::new(channel).max_decoding_message_size(usize::MAX))
    }

    fn error(&self, status: &Status) -> io::Error {
        let (address, message) = (self.address, printable(status.message()));
        io::Error::other(match control::is_refusal(status) {
            true => format!("the switch at {address} refused: {message}"),
            false => format!("the switch at {address} has gone, or is not aggswitch: {message}"),
        })
    }

    fn call<T>(&self, call: impl Future<Output = Result<Response<T>, Status>>) -> io::Result<T> {
        let reply = (self.runtime).block_on(async { tokio::time::timeout(PATIENCE, call).await });
        let silent = |_| io::Error::other(format!("{} gave no answer", self.address));
        let reply = reply.map_err(silent)?;
        Ok(reply.map_err(|status| self.error(&status))?.into_inner())
    }

    /// The switch as it is now.
    pub fn status(&self) -> io::Result<SwitchStatus> {
        let request = Secret::request(self.token.as_ref(), StatusRequest {});
        let reply = self.call(self.client()?.status(request))?;
        let status = serde_json::from_str(&reply.json).map_err(io::Error::from);
        status.explain("reading the status of a switch of another version")
    }

    /// The fault rules in force.
    pub fn faults(&self) -> io::Result<FaultRules> {
        self.exchange_faults(None)
    }

    /// Replaces the fault rules, and gives them as the switch has them.
    pub fn set_faults(&self, rules: &[FaultRule], seed: u64) -> io::Result<FaultRules> {
        let rules = rules.iter().map(ToString::to_string).collect();
        self.exchange_faults(Some(FaultRules { rules, seed }))
    }

    fn exchange_faults(&self, replacement: Option<FaultRules>) -> io::Result<FaultRules> {
        let request = Secret::request(self.token.as_ref(), FaultsRequest { replacement });
        self.call(self.client()?.faults(request))
    }

    /// Writes what the switch receives and sends to `path`, until there are `most` frames or `stop`
    /// ends, which is first polled once the capture has begun. The file is whole even after an error.
    pub fn capture(
        &self,
        path: &Path,
        most: u64,
        stop: impl Future<Output = ()>,
    ) -> io::Result<CaptureTotals> {
        let (open, requests) = mpsc::channel::<CaptureRequest>(1);
        let request = Secret::request(self.token.as_ref(), ReceiverStream::new(requests));
        let mut stream = self.call(self.client()?.capture(request))?;
        let writing = format!("writing {}", path.display());
        let mut file = Writer::create(path).explain(&writing)?;
        let mut totals = CaptureTotals::default();
        let copy = async {
            while totals.frames < most {
                let Some(batch) = stream.message().await.map_err(|e| self.error(&e))? else {
                    break;
                };
                totals.lost = batch.lost;
                for (_, frame) in (totals.frames..most).zip(batch.frames) {
                    let time = Duration::from_micros(frame.microseconds_since_1970);
                    file.write(time, &frame.ethernet).explain(&writing)?;
                    totals.frames += 1;
                }
                file.flush().explain(&writing)?;
            }
            Ok(())
        };
        let give_up = async {
            stop.await;
            drop(open);
            tokio::time::sleep(PATIENCE).await;
            Err(io::Error::other("the switch did not end the capture"))
        };
        self.runtime.block_on(async {
            tokio::select! { biased; outcome = give_up => outcome, outcome = copy => outcome }
        })?;
        file.finish().explain(&writing).map(|()| totals)
    }
}

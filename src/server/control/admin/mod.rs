//! Administration: status, metrics, the watcher that logs, captures and faults.

mod capture;
pub(super) mod metrics;
pub(super) mod snapshot;
pub(super) mod watch;

use std::sync::Arc;

use tonic::{Request, Response, Status, Streaming};

use super::Control;
use super::access::Caller;
use crate::io::control::proto::admin_server::{self, AdminServer};
use crate::io::control::proto::{
    CaptureRequest, FaultRules, FaultsRequest, StatusReply, StatusRequest,
};
use crate::server::rules::FaultRule;

/// The most fault rules. Each packet is tried against them in turn.
pub const MAX_RULES: usize = 1024;

pub(super) struct Service(Arc<Control>);

pub(super) fn service(control: &Arc<Control>) -> AdminServer<Service> {
    AdminServer::new(Service(Arc::clone(control))).max_decoding_message_size(256 * MAX_RULES)
}

#[tonic::async_trait]
impl admin_server::Admin for Service {
    type CaptureStream = capture::Frames;

    async fn status(
        &self,
        request: Request<StatusRequest>,
    ) -> Result<Response<StatusReply>, Status> {
        self.0.check_observer(&Caller::of(&request))?;
        let status = self.0.status().await.ok_or_else(stopped)?;
        let json = serde_json::to_string(&status).map_err(|e| Status::internal(e.to_string()))?;
        Ok(Response::new(StatusReply { json }))
    }

    async fn capture(
        &self,
        request: Request<Streaming<CaptureRequest>>,
    ) -> Result<Response<Self::CaptureStream>, Status> {
        let caller = Caller::of(&request);
        self.0.check_operator(&caller)?;
        let frames = capture::start(&self.0, caller.connection.hold(), request.into_inner()).await;
        frames.map(Response::new).ok_or_else(stopped)
    }

    async fn faults(
        &self,
        request: Request<FaultsRequest>,
    ) -> Result<Response<FaultRules>, Status> {
        self.0.check_operator(&Caller::of(&request))?;
        if let Some(FaultRules { rules, seed }) = request.into_inner().replacement {
            if rules.len() > MAX_RULES {
                return Err(Status::invalid_argument(format!(
                    "a switch takes up to {MAX_RULES} fault rules"
                )));
            }
            let rules: Result<Vec<FaultRule>, _> = rules.iter().map(|rule| rule.parse()).collect();
            let rules = rules.map_err(Status::invalid_argument)?;
            tracing::info!(rules = rules.len(), seed, "the fault rules were replaced");
            self.0.set_faults(&rules, seed).await;
        }
        Ok(Response::new(self.0.history().faults.clone()))
    }
}

fn stopped() -> Status {
    Status::unavailable("a data thread of the switch has stopped")
}

impl Control {
    /// Replaces the fault rules at once. The future ends when they are in force.
    pub fn set_faults(&self, rules: &[FaultRule], seed: u64) -> impl Future<Output = ()> + use<> {
        self.history().faults = FaultRules {
            rules: rules.iter().map(ToString::to_string).collect(),
            seed,
        };
        let done = self.data.set_faults(rules.to_vec(), seed);
        async { _ = done.await }
    }
}

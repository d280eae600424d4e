//! gRPC's own services, health and reflection, by which tools such as grpcurl find their way.

use tonic::server::NamedService;
use tonic::service::RoutesBuilder;
use tonic_health::ServingStatus;

use crate::io::control::proto::jobs_server::JobsServer;
use crate::io::control::stock::proto::session_server::SessionServer;
use crate::io::control::stock::proto::sync_server::SyncServer;

const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// Adds both. The stock services count as serving only if the switch `admits_stock` jobs.
pub(super) async fn add_services(routes: &mut RoutesBuilder, admits_stock: bool) {
    let (health, service) = tonic_health::server::health_reporter();
    for (name, is_serving) in [
        (JobsServer::<()>::NAME, true),
        (SessionServer::<()>::NAME, admits_stock),
        (SyncServer::<()>::NAME, admits_stock),
    ] {
        let status = if is_serving {
            ServingStatus::Serving
        } else {
            ServingStatus::NotServing
        };
        health.set_service_status(name, status).await;
    }
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    // Python's client, among others, still asks for the alpha.
    routes
        .add_service(service)
        .add_service(
            reflection()
                .build_v1()
                .expect("the build checked the descriptors"),
        )
        .add_service(
            reflection()
                .build_v1alpha()
                .expect("the build checked the descriptors"),
        );
}

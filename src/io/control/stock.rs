//! The messages of the stock control plane.

use crate::protocol::wire::{Host, Mac};

/// The messages of `proto/switchml.proto`.
#[allow(missing_docs, clippy::all)]
pub mod proto {
    tonic::include_proto!("switchml_proto");
}

/// The addresses in a session's request or reply.
pub fn host(mac: u64, ipv4: u32) -> Host {
    let [_, _, mac @ ..] = mac.to_be_bytes();
    Host {
        mac: Mac(mac),
        ip: ipv4.into(),
    }
}

/// A MAC as a session has it.
pub fn mac_number(Mac([a, b, c, d, e, f]): Mac) -> u64 {
    u64::from_be_bytes([0, 0, a, b, c, d, e, f])
}

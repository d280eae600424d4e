//! An in-network aggregation switch for any Linux box, over RoCEv2 and UDP.

pub mod capture;
pub mod cli;
pub mod doctor;
pub mod collective;
pub mod lab;
#[allow(unsafe_code)]
pub mod port;
pub mod reduce;
pub mod switch;
pub mod wire;

//! An in-network aggregation switch for any Linux box, over RoCEv2 and UDP.

pub mod capture;
pub mod cli;
pub mod collective;
pub mod config;
pub mod doctor;
pub mod inspect;
pub mod doctor;
pub mod faults;
pub mod lab;
#[allow(unsafe_code)]
pub mod port;
pub mod reduce;
pub mod sim;
pub mod switch;
pub mod text;
pub mod wire;
pub mod worker;

//! An in-network aggregation switch for any Linux box, over RoCEv2 and UDP.

// They panic on a stream that is closed or full.
#![cfg_attr(not(test), deny(clippy::print_stdout, clippy::print_stderr))]

pub mod capture;
pub mod cli;
pub mod collective;
pub mod config;
pub mod control;
pub mod doctor;
pub mod faults;
pub mod group;
pub mod inspect;
pub mod lab;
pub mod logging;
#[cfg(test)]
mod model;
#[allow(unsafe_code)]
pub mod port;
pub mod reduce;
pub mod server;
pub mod sim;
mod state;
pub mod status;
pub mod switch;
pub mod text;
pub mod tofino;
pub mod units;
pub mod wire;
pub mod worker;

pub use collective::WireFormat;
pub use group::{Config, Error, Group, Handle, Transport};
pub use reduce::{DataType, Element, Op};
pub use server::Server;

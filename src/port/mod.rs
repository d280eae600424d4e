//! Everything that touches the kernel, and the crate's only `unsafe` code.

pub mod attach;
pub mod cable;
pub mod ethtool;
mod explain;
pub mod float;
pub mod fork;
pub mod heap;
mod inbox;
pub mod link;
pub mod netlink;
pub mod netns;
mod outbox;
pub mod owner;
pub mod packet;
mod socket;
pub mod spawn;
pub mod splice;
pub mod stock_link;
pub mod switch_port;
pub mod sysfs;
pub mod udp;
pub mod verbs;
mod vnet;

pub(crate) use explain::Explain;
pub use socket::{Errors, wait};

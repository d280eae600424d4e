//! Everything that touches the kernel, and the crate's only `unsafe` code.

pub mod attach;
pub mod cable;
pub mod ethtool;
mod explain;
pub mod netlink;
pub mod netns;
pub mod spawn;
pub mod sysfs;
pub mod verbs;

pub(crate) use explain::Explain;

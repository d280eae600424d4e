//! Everything that touches the kernel, and the crate's only `unsafe` code.

pub mod attach;
mod explain;
pub mod netlink;
pub mod netns;

pub(crate) use explain::Explain;

//! The host's side of the Tofino program in `p4/`: its table entries, and checking a chip's
//! answers against the emulator's.

mod bfrt;
mod compare;
mod entries;
mod fields;
pub mod limits;

pub use bfrt::bfshell_script;
pub use compare::Comparison;
pub use entries::{Job, default_ports};

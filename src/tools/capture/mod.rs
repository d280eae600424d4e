//! Capture files: reading pcap and pcapng as tcpdump and Wireshark save them.

mod link;
mod reader;
mod superframe;
#[cfg(test)]
mod tests;

use std::time::Duration;

pub use reader::{Error, Reader};
pub use superframe::as_packet;

/// One captured frame, as Ethernet whatever the capture's link type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame<'a> {
    /// When it was captured, since the Unix epoch.
    pub timestamp: Duration,
    /// The captured bytes. A MAC address that the capture does not record is all zeros.
    pub data: &'a [u8],
    /// How long `data` would be had the capture kept all of it.
    pub original_len: usize,
}

impl Frame<'_> {
    /// Whether the capture kept only the start of the frame.
    pub fn is_truncated(&self) -> bool {
        self.data.len() < self.original_len
    }
}

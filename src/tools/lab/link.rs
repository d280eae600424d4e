//! What makes a veth pair behave like a cable: a rate, and loss.

use std::io;
use std::process::Command;

use crate::io::Explain;
use crate::io::netlink::TokenBucket;
use crate::io::netns::Namespace;

/// The token bucket for a link of this rate.
///
/// The burst holds one 64 KiB super-frame with its segments' headers, so that neither TCP nor UDP pays
/// for having one cut, and a quarter of a millisecond more for a timer that fires late. A larger one
/// would let more of a transfer through unpaced. The queue is deep enough that senders which keep to a
/// window lose nothing.
pub(super) fn bucket(bits_per_second: u64) -> TokenBucket {
    let bytes_per_second = bits_per_second / 8;
    TokenBucket {
        bytes_per_second,
        burst: (72 << 10) + (bytes_per_second / 4000) as u32,
        queue: (bytes_per_second / 20).clamp(4 << 20, 64 << 20) as u32,
    }
}

/// Drops each IPv4 frame that passes `hook` and fits `matches` with probability `loss`, by an
/// nftables table of `family` in `namespace`.
pub(super) fn drop_frames(
    namespace: &Namespace,
    family: &str,
    hook: &str,
    matches: &str,
    loss: f64,
) -> io::Result<()> {
    const SCALE: u32 = 1_000_000;
    let lost = (loss * f64::from(SCALE)).round() as u32;
    let dice = match lost {
        SCALE.. => String::new(),
        _ => format!("numgen random mod {SCALE} < {lost}"),
    };
    let rules = format!(
        "add table {family} lab; \
         add chain {family} lab loss {{ type filter hook {hook} priority 0; }}; \
         add rule {family} lab loss ether type ip {matches} {dice} counter drop"
    );
    let nft = super::find_program("nft", "nftables").explain("loss needs nftables")?;
    let output = namespace
        .contain(Command::new(nft).arg(rules))
        .output()
        .explain("cannot run nft")?;
    if output.status.success() {
        return Ok(());
    }
    let complaint = String::from_utf8_lossy(&output.stderr);
    let complaint = complaint.lines().next().unwrap_or_default();
    Err(io::Error::other(format!(
        "loss needs nftables with numgen and the {family} family, and nft says: {complaint}"
    )))
}

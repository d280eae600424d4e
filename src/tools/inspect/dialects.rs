//! What the two dialects carry inside UDP or RoCE.

use zerocopy::FromBytes;

use super::Record;
use crate::protocol::collective::Chunk;
use crate::protocol::wire::native::{Descriptor, Kind, Message, Mismatch, Probe, Report};
use crate::protocol::wire::switchml::UdpHeader;
use crate::protocol::wire::{Hashed, Malformed};

/// Describes a native message, which is known by its CRC, or adds nothing.
pub fn describe_native(bytes: &[u8], record: &mut Record) -> Result<(), Malformed> {
    let Message { kind, header, body } = Message::parse(Hashed::new(bytes))?;
    record.text("kind", format!("{kind:?}").to_lowercase());
    let rank_field = if kind == Kind::Answer {
        "serial"
    } else {
        "rank"
    };
    record.number(rank_field, header.rank.get());
    // In a handshake this field holds the cookie, which is as secret as the key.
    if !matches!(
        kind,
        Kind::Hello | Kind::Challenge | Kind::Confirm | Kind::Welcome
    ) {
        record.number("sequence", header.sequence.get());
    }
    match kind {
        Kind::Request | Kind::Answer => {
            record.text("call", call(&header.descriptor));
            record.number("offset", header.descriptor.offset.get());
            record.number("span", header.descriptor.span.get());
        }
        Kind::Probe => {
            if let Ok((probe, _)) = Probe::ref_from_prefix(body) {
                record.number("id", probe.id.get());
                record.number("wanted", probe.wanted.iter().count() as u64);
            }
        }
        Kind::Report => {
            if let Ok((report, _)) = Report::ref_from_prefix(body) {
                record.number("id", report.id.get());
                record.number("missing", report.missing.iter().count() as u64);
                let ranks: Vec<_> = report.waiting_for.iter().map(|r| r.to_string()).collect();
                record.text("waiting_for", ranks.join(","));
            }
        }
        Kind::Mismatch => {
            if let Ok((Mismatch { ranks, descriptors }, _)) = Mismatch::ref_from_prefix(body) {
                let side = |i: usize| format!("rank {}: {}", ranks[i], call(&descriptors[i]));
                record.text("mismatch", [side(0), side(1)].join("; "));
            }
        }
        _ => {}
    }
    Ok(())
}

fn call(descriptor: &Descriptor) -> String {
    Chunk::decode(descriptor).map_or("unknown".into(), |chunk| chunk.call.to_string())
}

/// Describes a datagram of the stock dialect, or adds nothing.
pub fn describe_stock_udp(datagram: &[u8], record: &mut Record) -> Result<(), Malformed> {
    let (header, _) = UdpHeader::parse(datagram)?;
    record.number("job_number", header.job_number);
    record.number("packet_id", header.packet_id.get());
    record.number("slot", header.pool_index().slot() as u64);
    record.number("set", header.pool_index().set() as u64);
    record.number("e0", header.exponents[0]);
    record.number("e1", header.exponents[1]);
    Ok(())
}

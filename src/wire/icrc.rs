//! The invariant CRC that ends every RoCE packet (InfiniBand annex A17.3.3).
//!
//! It is the CRC-32 of eight 0xff bytes and the packet from its IP header on, with the fields
//! that routers may change set to ones. It is stored little-endian.

use crc32fast::Hasher;
use zerocopy::IntoBytes;

use super::{Envelope, Ipv4, Udp};

/// The length of an ICRC.
pub const LEN: usize = 4;

/// The ICRC of `packet`, which runs from an IPv4 or IPv6 header to the end of the pad. `None` if
/// it is too short to hold a BTH.
pub fn compute(packet: &[u8]) -> Option<u32> {
    let mut masked = [0; 60 + 8 + 12];
    let first = *packet.first()?;
    let ipv6 = first >> 4 == 6;
    let ip_len = if ipv6 {
        40
    } else {
        usize::from(first & 0xf) * 4
    };
    let masked = &mut masked[..ip_len + 8 + 12];
    let (headers, rest) = packet.split_at_checked(masked.len())?;
    masked.copy_from_slice(headers);
    if ipv6 {
        // Traffic class, flow label and hop limit.
        masked[0] |= 0x0f;
        masked[1..4].fill(0xff);
        masked[7] = 0xff;
    } else {
        mask_ipv4(masked);
    }
    mask_udp_and_bth(&mut masked[ip_len..]);
    let mut hasher = Hasher::new();
    for part in [&[0xff; 8][..], masked, rest] {
        hasher.update(part);
    }
    Some(hasher.finalize())
}

/// Whether `packet`, which starts at its IP header, ends in its own ICRC.
pub fn is_valid(packet: &[u8]) -> bool {
    (packet.split_last_chunk())
        .is_some_and(|(covered, stored)| compute(covered) == Some(u32::from_le_bytes(*stored)))
}

/// TOS, TTL and the header checksum.
#[inline]
fn mask_ipv4(ip: &mut [u8]) {
    for at in [1, 8, 10, 11] {
        ip[at] = 0xff;
    }
}

/// The UDP checksum, and the BTH's byte of congestion marks.
#[inline]
fn mask_udp_and_bth(udp: &mut [u8]) {
    for at in [6, 7, size_of::<Udp>() + 4] {
        udp[at] = 0xff;
    }
}

/// Computes ICRCs from the headers and the payload's own CRC-32, without reading the payload.
///
/// CRCs are linear: that of A then B is that of A, advanced over as many zeros as B is long,
/// XOR that of B. Advancing is a table for each length, of which a job uses few.
#[derive(Clone)]
pub struct Combiner(Box<[Advance; 16]>);

/// Its tables are only a cache.
impl std::fmt::Debug for Combiner {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("Combiner(..)")
    }
}

impl Default for Combiner {
    fn default() -> Self {
        Self(Box::new([Advance::over(0); 16]))
    }
}

impl Combiner {
    /// The ICRC of the packet in `envelope` with `transport` headers (the BTH and what follows
    /// it, 12 to 32 bytes), then `len` bytes whose CRC-32 is `crc`, then `pad`.
    #[inline]
    pub fn icrc(
        &mut self,
        envelope: &Envelope,
        transport: &[u8],
        (crc, len): (u32, usize),
        pad: &[u8],
    ) -> u32 {
        const IP: usize = 4;
        const UDP: usize = IP + size_of::<Ipv4>();
        const BTH: usize = UDP + size_of::<Udp>();
        let mut masked = [0xff; BTH + 32];
        masked[IP..UDP].copy_from_slice(envelope.ip.as_bytes());
        masked[UDP..BTH].copy_from_slice(envelope.udp.as_bytes());
        match <&[u8; 32]>::try_from(transport) {
            // The usual length, as a constant, makes this two moves and not a call.
            Ok(transport) => masked[BTH..].copy_from_slice(transport),
            Err(_) => masked[BTH..][..transport.len()].copy_from_slice(transport),
        }
        mask_ipv4(&mut masked[IP..]);
        mask_udp_and_bth(&mut masked[UDP..]);
        // All ones is the CRC of the first four 0xff bytes; what is left is whole vectors.
        let mut headers = Hasher::new_with_initial(u32::MAX);
        headers.update(&masked[..BTH + transport.len()]);

        let advance = &mut self.0[(len as u32).wrapping_mul(0x9e37_79b1) as usize >> 28];
        if advance.len != len {
            *advance = Advance::over(len);
        }
        let unpadded = advance.apply(headers.finalize()) ^ crc;
        if pad.is_empty() {
            return unpadded;
        }
        let mut padded = Hasher::new_with_initial(unpadded);
        padded.update(pad);
        padded.finalize()
    }
}

/// Multiplication by x^(8 len) modulo the CRC's polynomial, four bits at a time.
#[derive(Clone, Copy, Debug)]
struct Advance {
    len: usize,
    nibbles: [[u32; 16]; 8],
}

impl Advance {
    #[cold]
    fn over(len: usize) -> Self {
        const POLYNOMIAL: u32 = 0xedb8_8320;
        // Bits are reflected: the top one is x^0, and each lower one is x times the one above.
        let mut one = Hasher::new_with_initial(1 << 31);
        one.combine(&Hasher::new_with_initial_len(0, len as u64));
        let mut image = one.finalize();
        let mut nibbles = [[0; 16]; 8];
        for bit in (0..32).rev() {
            for (value, entry) in nibbles[bit / 4].iter_mut().enumerate() {
                *entry ^= image * (value as u32 >> (bit % 4) & 1);
            }
            image = (image >> 1) ^ (POLYNOMIAL * (image & 1));
        }
        Self { len, nibbles }
    }

    #[inline]
    fn apply(&self, crc: u32) -> u32 {
        let images = self.nibbles.iter().enumerate();
        images.fold(0, |sum, (i, table)| {
            sum ^ table[(crc >> (4 * i)) as usize & 0xf]
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn combining_agrees_with_one_pass_over_the_packet() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut combiner = Combiner::default();
        let address = "198.18.0.1:4791".parse().unwrap();
        for _ in 0..500 {
            let (transport, pad) = (rng.choice([12, 16, 28, 32]).unwrap(), rng.usize(..4));
            let mut bytes = vec![0; transport + rng.usize(..4097) + pad];
            rng.fill(&mut bytes);
            let envelope = Envelope::for_datagram(address, address);
            let envelope = envelope.segment(rng.usize(..64), bytes.len() + LEN);
            let packet = [&envelope.to_bytes()[14..], &bytes].concat();

            let (transport, rest) = bytes.split_at(transport);
            let (payload, pad) = rest.split_at(rest.len() - pad);
            let payload = (crc32fast::hash(payload), payload.len());
            let combined = combiner.icrc(&envelope, transport, payload, pad);
            assert_eq!(Some(combined), compute(&packet));
        }
    }
}

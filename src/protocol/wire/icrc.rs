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
/// CRCs are linear, which is used twice. That of A then B is that of A, advanced over as many zeros
/// as B is long, XOR that of B; advancing is a table for each length, of which a job uses few. And
/// one packet's headers differ from the last one's in a few bytes, each of which changes their CRC
/// by an amount that depends only on its place.
#[derive(Clone)]
pub struct Combiner {
    advances: Box<[Advance; 16]>,
    /// The last headers, as [`words`] gives them, and their CRC.
    last: ([u64; 8], u32),
}

/// Its tables are only a cache.
impl std::fmt::Debug for Combiner {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("Combiner(..)")
    }
}

impl Default for Combiner {
    fn default() -> Self {
        let mut zeros = [0; 4 + 64];
        zeros[..4].fill(0xff);
        Self {
            advances: Box::new([Advance::over(0); 16]),
            last: ([0; 8], crc32fast::hash(&zeros)),
        }
    }
}

/// What a change to each byte of 64 does to their CRC.
static EFFECTS: [[u32; 256]; 64] = {
    let mut effects = [[0; 256]; 64];
    let mut value = 0;
    while value < 256 {
        let (mut effect, mut bits) = (value as u32, 0);
        while bits < 8 * 64 {
            effect = times_x(effect);
            bits += 1;
            if bits % 8 == 0 {
                effects[64 - bits / 8][value] = effect;
            }
        }
        value += 1;
    }
    effects
};

/// Multiplies by x modulo the CRC's polynomial. Bits are reflected: the top one is x^0.
const fn times_x(value: u32) -> u32 {
    (value >> 1) ^ (0xedb8_8320 * (value & 1))
}

/// The 64 bytes that the ICRC covers after its first four, masked, for a write in one packet.
#[inline(always)]
fn words(envelope: &Envelope, transport: &[u8; 32]) -> [u64; 8] {
    let Envelope { ip, udp, .. } = envelope;
    // Field by field, since a wide load of what was just stored in pieces would stall.
    let pair = |field: [u8; 2]| u64::from(u16::from_le_bytes(field));
    let quad = |field: [u8; 4]| u64::from(u32::from_le_bytes(field));
    let (quads, _) = transport.as_chunks::<4>();
    let word = |index: usize| quad(quads[2 * index]) | quad(quads[2 * index + 1]) << 32;
    [
        0xff00_ffff_ffff | u64::from(ip.version_ihl) << 32 | pair(ip.total_len.to_bytes()) << 48,
        0xffff_00ff_0000_0000
            | pair(ip.identification.to_bytes())
            | pair(ip.flags_fragment.to_bytes()) << 16
            | u64::from(ip.protocol) << 40,
        quad(ip.source) | quad(ip.destination) << 32,
        0xffff << 48
            | pair(udp.source_port.to_bytes())
            | pair(udp.destination_port.to_bytes()) << 16
            | pair(udp.length.to_bytes()) << 32,
        0xff << 32 | word(0),
        word(1),
        word(2),
        word(3),
    ]
}

impl Combiner {
    #[inline(always)]
    fn hash_headers(&mut self, envelope: &Envelope, transport: &[u8]) -> u32 {
        let Ok(transport) = <&[u8; 32]>::try_from(transport) else {
            let mut packet = [0; Envelope::IP_UDP_LEN + 32];
            let (ip, rest) = packet.split_at_mut(size_of::<Ipv4>());
            ip.copy_from_slice(envelope.ip.as_bytes());
            rest[..size_of::<Udp>()].copy_from_slice(envelope.udp.as_bytes());
            rest[size_of::<Udp>()..][..transport.len()].copy_from_slice(transport);
            return compute(&packet[..Envelope::IP_UDP_LEN + transport.len()])
                .expect("it has a BTH");
        };
        let (last, crc) = &mut self.last;
        for (index, word) in words(envelope, transport).into_iter().enumerate() {
            let mut changed = std::mem::replace(&mut last[index], word) ^ word;
            while changed != 0 {
                let byte = changed.trailing_zeros() as usize / 8;
                *crc ^= EFFECTS[8 * index + byte][usize::from((changed >> (8 * byte)) as u8)];
                changed &= !(0xff << (8 * byte));
            }
        }
        *crc
    }

    /// The ICRC of the packet in `envelope` with `transport` headers (the BTH and what follows
    /// it, 12 to 32 bytes), then `len` bytes whose CRC-32 is `crc`, then `pad`.
    #[inline(always)]
    pub fn icrc(
        &mut self,
        envelope: &Envelope,
        transport: &[u8],
        (crc, len): (u32, usize),
        pad: &[u8],
    ) -> u32 {
        let headers = self.hash_headers(envelope, transport);
        let advance = &mut self.advances[(len as u32).wrapping_mul(0x9e37_79b1) as usize >> 28];
        if advance.len != len {
            *advance = Advance::over(len);
        }
        let unpadded = advance.apply(headers) ^ crc;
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
        let mut one = Hasher::new_with_initial(1 << 31);
        one.combine(&Hasher::new_with_initial_len(0, len as u64));
        let mut image = one.finalize();
        let mut nibbles = [[0; 16]; 8];
        for bit in (0..32).rev() {
            for (value, entry) in nibbles[bit / 4].iter_mut().enumerate() {
                *entry ^= image * (value as u32 >> (bit % 4) & 1);
            }
            image = times_x(image);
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

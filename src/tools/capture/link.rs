//! Turning each link type's header into an Ethernet header.
//!
//! The layouts are those of <https://www.tcpdump.org/linktypes.html>.

const ETHERNET: u32 = 1;
const RAW_IP: u32 = 101;
const COOKED_V1: u32 = 113;
const IPV4: u32 = 228;
const IPV6: u32 = 229;
const COOKED_V2: u32 = 276;

/// A link type that can carry IP.
#[derive(Clone, Copy)]
pub enum Link {
    Ethernet,
    RawIp,
    CookedV1,
    CookedV2,
}

impl Link {
    /// The link type with this number, or else the number.
    pub fn from_code(code: u32) -> Result<Self, u32> {
        // A pcap header keeps the length of the frame check sequence in the upper bits.
        match code & 0xffff {
            ETHERNET => Ok(Self::Ethernet),
            RAW_IP | IPV4 | IPV6 => Ok(Self::RawIp),
            COOKED_V1 => Ok(Self::CookedV1),
            COOKED_V2 => Ok(Self::CookedV2),
            other => Err(other),
        }
    }

    /// Writes `record` to `frame` as Ethernet, or leaves that empty if the link's header is cut.
    pub fn to_ethernet(self, record: &[u8], frame: &mut Vec<u8>) {
        frame.clear();
        let (source, ether_type, packet): (&[u8], &[u8], &[u8]) = match (self, record) {
            (Self::Ethernet, _) => return frame.extend_from_slice(record),
            (Self::RawIp, [first, ..]) if first >> 4 == 6 => (&[0; 6], &[0x86, 0xdd], record),
            (Self::RawIp, _) => (&[0; 6], &[0x08, 0x00], record),
            (Self::CookedV1, r) if r.len() >= 16 => (&r[6..12], &r[14..16], &r[16..]),
            (Self::CookedV2, r) if r.len() >= 20 => (&r[12..18], &r[0..2], &r[20..]),
            _ => return,
        };
        for part in [&[0; 6], source, ether_type, packet] {
            frame.extend_from_slice(part);
        }
    }
}

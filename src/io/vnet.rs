//! The header through which a packet socket asks for and reports offloads (`virtio_net_hdr`).

use zerocopy::{FromBytes, Immutable, IntoBytes};

const NEEDS_CHECKSUM: u8 = 1;
/// `VIRTIO_NET_HDR_GSO_UDP_L4`, which Linux takes from 6.2 on.
const GSO_UDP: u8 = 5;

/// All zeros stands for a plain frame.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct VnetHeader {
    flags: u8,
    gso_type: u8,
    header_len: u16,
    gso_size: u16,
    checksum_start: u16,
    checksum_offset: u16,
}

impl VnetHeader {
    /// Asks for the UDP payload that follows `header_len` bytes to be cut at `segment_size`. The
    /// kernel refuses that unless it is asked for UDP checksums too (`virtio_net_hdr_to_skb`).
    pub fn segmented(header_len: usize, segment_size: usize) -> Self {
        Self {
            flags: NEEDS_CHECKSUM,
            gso_type: GSO_UDP,
            header_len: header_len as u16,
            gso_size: segment_size as u16,
            checksum_start: header_len as u16 - 8,
            checksum_offset: 6,
        }
    }

    /// The size of the segments, if the frame is a UDP super-frame.
    pub fn segment_size(&self) -> Option<usize> {
        (self.gso_type == GSO_UDP).then_some(self.gso_size.into())
    }
}

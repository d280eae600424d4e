//! UDP payloads on their way to one host, gathered for one system call.

use std::ops::Range;

use arrayvec::ArrayVec;

/// Bytes to send, whose CRC-32 is known already.
pub trait Payload<'a> {
    /// How many bytes there are.
    fn size(&self) -> usize;
    /// Their CRC-32.
    fn crc(&self) -> u32;
    /// Adds them to the segment that `batch` is building.
    fn append_to(&self, batch: &mut Batch<'a>);
}

/// A slice and its CRC-32: hashed once, however many workers get it.
#[derive(Clone, Copy, Debug)]
pub struct Hashed<'a> {
    pub(super) bytes: &'a [u8],
    pub(super) crc: u32,
}

impl<'a> Hashed<'a> {
    /// Hashes `bytes`.
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Self {
        let crc = crc32fast::hash(bytes);
        Self { bytes, crc }
    }

    /// The bytes that were hashed.
    #[inline]
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }
}

impl<'a> Payload<'a> for Hashed<'a> {
    #[inline]
    fn size(&self) -> usize {
        self.bytes.len()
    }

    #[inline]
    fn crc(&self) -> u32 {
        self.crc
    }

    #[inline]
    fn append_to(&self, batch: &mut Batch<'a>) {
        batch.refer(self.bytes);
    }
}

enum Part<'a> {
    Copied(Range<usize>),
    Borrowed(&'a [u8]),
}

/// The most header and trailer bytes in one segment.
const FRAMING: usize = 80;

/// Up to 64 UDP payloads ("segments") of one size, but for a last that may be shorter: what
/// segmentation offload takes. Headers are copied in and data is borrowed. It never allocates.
#[derive(Default)]
pub struct Batch<'a> {
    copied: ArrayVec<u8, { Batch::MAX_SEGMENTS * FRAMING }>,
    parts: ArrayVec<Part<'a>, { Batch::MAX_PARTS }>,
    segment_size: usize,
    segments: usize,
    len: usize,
}

impl<'a> Batch<'a> {
    /// `UDP_MAX_SEGMENTS` of Linux before 6.9.
    pub const MAX_SEGMENTS: usize = 64;
    /// The most slices that [`parts`](Self::parts) gives.
    pub const MAX_PARTS: usize = 2 * Self::MAX_SEGMENTS + 1;
    /// The most bytes, such that a tagged super-frame stays below a device's `gso_max_size`.
    pub const MAX_LEN: usize = 65_488;

    /// Whether a segment of `size` bytes may follow, if segments may go `together` at all.
    #[inline]
    pub fn fits(&self, size: usize, together: bool) -> bool {
        self.segments == 0
            || (together
                && size <= self.segment_size
                && self.len == self.segments * self.segment_size
                && self.segments < Self::MAX_SEGMENTS
                && self.len + size <= Self::MAX_LEN)
    }

    /// Starts a segment of `size` bytes that [`fits`](Self::fits), and gives its index. The caller
    /// adds exactly that many: one borrowed slice, and up to 80 copied bytes around it.
    #[inline]
    pub fn begin(&mut self, size: usize) -> usize {
        debug_assert!(self.fits(size, true));
        if self.segments == 0 {
            self.segment_size = size;
        }
        self.len += size;
        self.segments += 1;
        self.segments - 1
    }

    /// Copies a header or trailer in.
    #[inline(always)]
    pub fn copy(&mut self, bytes: &[u8]) {
        let start = self.copied.len();
        let room = match <&[u8; 32]>::try_from(bytes) {
            // The usual length, as a constant, makes this two moves and not a call.
            Ok(header) => self.copied.try_extend_from_slice(header),
            Err(_) => self.copied.try_extend_from_slice(bytes),
        };
        room.expect("a segment has at most 80 bytes of framing");
        match self.parts.last_mut() {
            Some(Part::Copied(range)) => range.end = self.copied.len(),
            _ => self.parts.push(Part::Copied(start..self.copied.len())),
        }
    }

    /// Adds `bytes` without copying them.
    #[inline]
    pub fn refer(&mut self, bytes: &'a [u8]) {
        if !bytes.is_empty() {
            self.parts.push(Part::Borrowed(bytes));
        }
    }

    /// Empties the batch.
    #[inline]
    pub fn clear(&mut self) {
        self.copied.clear();
        self.parts.clear();
        (self.segments, self.len) = (0, 0);
    }

    /// The slices that make up the segments, end to end.
    #[inline]
    pub fn parts(&self) -> impl Iterator<Item = &[u8]> {
        self.parts.iter().map(|part| match part {
            Part::Copied(range) => &self.copied[range.clone()],
            Part::Borrowed(bytes) => bytes,
        })
    }

    /// Appends the segments to `bytes`, end to end.
    #[inline]
    pub fn copy_to(&self, bytes: &mut Vec<u8>) {
        self.parts().for_each(|part| bytes.extend_from_slice(part));
    }

    /// Calls `each` with the index and the bytes of each segment. This copies them.
    pub fn cut(&self, mut each: impl FnMut(usize, &[u8])) {
        let mut bytes = Vec::with_capacity(self.len);
        self.copy_to(&mut bytes);
        for (index, segment) in bytes.chunks(self.segment_size.max(1)).enumerate() {
            each(index, segment);
        }
    }

    /// The size of every segment but the last.
    pub fn segment_size(&self) -> usize {
        self.segment_size
    }

    /// How many segments there are.
    pub fn segments(&self) -> usize {
        self.segments
    }

    /// The bytes in all segments.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there is no segment.
    pub fn is_empty(&self) -> bool {
        self.segments == 0
    }

    /// Hands `payloads` to `emit`, a segment each: in as few batches as their sizes allow if they
    /// may go `together`, and otherwise one by one.
    #[inline]
    pub fn pack<P: Payload<'a>>(
        payloads: impl Iterator<Item = P>,
        together: bool,
        mut emit: impl FnMut(&Self),
    ) {
        let mut batch = Self::default();
        for payload in payloads {
            if !batch.fits(payload.size(), together) {
                emit(&batch);
                batch.clear();
            }
            batch.begin(payload.size());
            payload.append_to(&mut batch);
        }
        if !batch.is_empty() {
            emit(&batch);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn batches(sizes: &[usize]) -> Vec<Vec<usize>> {
        let data = [7; 9000];
        let mut batches = Vec::new();
        Batch::pack(
            sizes.iter().map(|&n| Hashed::new(&data[..n])),
            true,
            |batch| {
                let mut cut = Vec::new();
                batch.cut(|_, segment| cut.push(segment.len()));
                batches.push(cut);
            },
        );
        batches
    }

    #[test]
    fn a_batch_ends_after_a_short_segment_and_before_a_long_one() {
        assert_eq!(batches(&[9, 9, 4, 4, 5]), [vec![9, 9, 4], vec![4], vec![5]]);
    }

    #[test]
    fn a_batch_stays_within_the_kernels_limits() {
        assert_eq!(batches(&[40; 65]), [vec![40; 64], vec![40]]);
        assert_eq!(batches(&[9000; 8]), [vec![9000; 7], vec![9000]]);
    }
}

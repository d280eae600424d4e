//! A streaming reader of pcap and pcapng.

use std::fs::File;
use std::io::{self, Chain, Cursor, ErrorKind, Read};
use std::path::Path;
use std::time::Duration;

use pcap_file::pcap::{PcapReadError, PcapReader, PcapTsResolution};
use pcap_file::pcapng::blocks::{ENHANCED_PACKET_BLOCK, PACKET_BLOCK, SIMPLE_PACKET_BLOCK};
use pcap_file::pcapng::{Block, PcapNgReadError, PcapNgReader};

use super::Frame;
use super::link::Link;

/// The longest record. libpcap's own limit for Ethernet is a sixteenth of it.
const MAX_RECORD: usize = 4 << 20;

/// Why a capture could not be read, or read to its end.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The file could not be read.
    #[error(transparent)]
    Io(io::Error),
    /// The file has no bytes.
    #[error("the file is empty")]
    Empty,
    /// The file is compressed, with the program named.
    #[error("the file is compressed with {0}: run `{0} -d` on it first")]
    Compressed(&'static str),
    /// The file is something else.
    #[error("the file is neither pcap nor pcapng")]
    NotACapture,
    /// The frames are of a kind that cannot hold RoCEv2.
    #[error("link type {0} is not Ethernet, Linux cooked or raw IP")]
    LinkType(u32),
    /// The last record is not whole, as when the capturing program was killed.
    #[error("the file is cut off in the middle of a record, or a record's length is damaged")]
    CutOff,
    /// A record is not as its format requires.
    #[error("the file is damaged")]
    Damaged(#[source] Box<dyn std::error::Error + Send + Sync>),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::UnexpectedEof => Self::CutOff,
            _ => Self::Io(error),
        }
    }
}

impl From<PcapReadError> for Error {
    fn from(error: PcapReadError) -> Self {
        match error {
            PcapReadError::Io(error) => error.into(),
            other => Self::Damaged(other.into()),
        }
    }
}

impl From<PcapNgReadError> for Error {
    fn from(error: PcapNgReadError) -> Self {
        match error {
            PcapNgReadError::Io(error) => error.into(),
            other => Self::Damaged(other.into()),
        }
    }
}

/// The magic number, put back before the rest, so that a pipe can be read too.
type Source<R> = Chain<Cursor<Vec<u8>>, R>;

enum Format<R: Read> {
    Pcap(PcapReader<Source<R>>),
    PcapNg(PcapNgReader<Source<R>>),
}

/// Reads a capture one frame at a time, in constant memory.
pub struct Reader<R: Read = File> {
    format: Format<R>,
    frame: Vec<u8>,
    timestamp: Duration,
}

impl Reader {
    /// Opens the capture at `path`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::new(File::open(path)?)
    }
}

impl<R: Read> Reader<R> {
    /// Reads a capture from `source`, whose first bytes tell its format.
    pub fn new(mut source: R) -> Result<Self, Error> {
        let mut magic = Vec::new();
        (&mut source).take(4).read_to_end(&mut magic)?;
        let source = Cursor::new(magic.clone()).chain(source);
        let format = match magic[..] {
            [0xa1, 0xb2, 0xc3, 0xd4]
            | [0xd4, 0xc3, 0xb2, 0xa1]
            | [0xa1, 0xb2, 0x3c, 0x4d]
            | [0x4d, 0x3c, 0xb2, 0xa1] => {
                Format::Pcap(PcapReader::with_capacity(source, MAX_RECORD)?)
            }
            [0x0a, 0x0d, 0x0d, 0x0a] => {
                Format::PcapNg(PcapNgReader::with_capacity(source, MAX_RECORD)?)
            }
            [0x1f, 0x8b, ..] => return Err(Error::Compressed("gzip")),
            [0x28, 0xb5, 0x2f, 0xfd] => return Err(Error::Compressed("zstd")),
            [0x04, 0x22, 0x4d, 0x18] => return Err(Error::Compressed("lz4")),
            [0xfd, b'7', b'z', b'X'] => return Err(Error::Compressed("xz")),
            [] => return Err(Error::Empty),
            _ => return Err(Error::NotACapture),
        };
        Ok(Self {
            format,
            frame: Vec::new(),
            timestamp: Duration::ZERO,
        })
    }

    /// The next frame, or `None` at the end. After an error there is nothing more to read.
    pub fn next_frame(&mut self) -> Result<Option<Frame<'_>>, Error> {
        // Keeps a record, and gives the number of its bytes that the capture left out.
        let mut keep = |link: u32, timestamp: Option<Duration>, record: &[u8], original: u32| {
            let link = Link::from_code(link).map_err(Error::LinkType)?;
            link.to_ethernet(record, &mut self.frame);
            self.timestamp = timestamp.unwrap_or(self.timestamp);
            Ok::<_, Error>((original as usize).saturating_sub(record.len()))
        };
        let missing = match &mut self.format {
            Format::Pcap(file) => {
                let header = file.header();
                // Raw, because real files hold frames longer than the snaplen that they state.
                let Some(record) = file.next_raw_packet().transpose()? else {
                    return Ok(None);
                };
                let fraction = match header.ts_resolution {
                    PcapTsResolution::MicroSecond => Duration::from_micros(record.ts_frac.into()),
                    PcapTsResolution::NanoSecond => Duration::from_nanos(record.ts_frac.into()),
                };
                let time = Some(Duration::from_secs(record.ts_sec.into()) + fraction);
                keep(header.datalink.into(), time, &record.data, record.orig_len)?
            }
            Format::PcapNg(file) => loop {
                let Some((raw, state)) = file.next_raw_block().transpose()? else {
                    return Ok(None);
                };
                if ![ENHANCED_PACKET_BLOCK, SIMPLE_PACKET_BLOCK, PACKET_BLOCK].contains(&raw.type_)
                {
                    continue;
                }
                let block = raw.try_into_block(state).map_err(PcapNgReadError::from)?;
                let (interface, time, record, original) = match block {
                    Block::EnhancedPacket(b) => {
                        (b.interface_id, Some(b.timestamp), b.data, b.original_len)
                    }
                    Block::Packet(b) => (
                        b.interface_id.into(),
                        Some(b.timestamp),
                        b.data,
                        b.original_len,
                    ),
                    Block::SimplePacket(b) => (0, None, b.data, b.original_len),
                    _ => continue,
                };
                // Decoding the block has checked that its interface exists.
                let link = state.interfaces()[interface as usize].linktype;
                break keep(link.into(), time, &record, original)?;
            },
        };
        Ok(Some(Frame {
            timestamp: self.timestamp,
            data: &self.frame,
            original_len: self.frame.len() + missing,
        }))
    }
}

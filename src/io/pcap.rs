//! A writer of pcap files that are the same on every host.

use std::fs::{File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

const MICROSECOND_MAGIC: u32 = 0xa1b2_c3d4;
const VERSION_2_4: u32 = 2 | 4 << 16;
const ETHERNET: u32 = 1;
/// tcpdump's default, which holds any super-frame.
const SNAPLEN: usize = 262_144;

/// Writes Ethernet frames as little-endian pcap, with timestamps in microseconds.
pub struct Writer {
    file: BufWriter<File>,
}

impl Writer {
    /// Creates the file at `path`, replacing any that is there. It is for its owner alone,
    /// since frames hold job keys.
    pub fn create(path: impl AsRef<Path>) -> io::Result<Self> {
        let mut options = File::options();
        options.write(true).create(true).truncate(true).mode(0o600);
        let file = options.open(path)?;
        if file.metadata()?.is_file() {
            // It fails on another user's file, and on a file system that has no permissions.
            let _ = file.set_permissions(Permissions::from_mode(0o600));
        }
        let file = BufWriter::with_capacity(SNAPLEN, file);
        let mut writer = Self { file };
        writer.words(&[
            MICROSECOND_MAGIC,
            VERSION_2_4,
            0,
            0,
            SNAPLEN as u32,
            ETHERNET,
        ])?;
        Ok(writer)
    }

    /// Appends a frame, seen at `timestamp` since the Unix epoch.
    pub fn write(&mut self, timestamp: Duration, frame: &[u8]) -> io::Result<()> {
        let kept = &frame[..frame.len().min(SNAPLEN)];
        self.words(&[
            timestamp.as_secs().try_into().unwrap_or(u32::MAX),
            timestamp.subsec_micros(),
            kept.len() as u32,
            frame.len().try_into().unwrap_or(u32::MAX),
        ])?;
        self.file.write_all(kept)
    }

    /// Writes out what is buffered, so that another program can read every frame so far.
    pub fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }

    /// Closes the file. Dropping the writer does so too, but cannot report a full disk.
    pub fn finish(mut self) -> io::Result<()> {
        self.flush()
    }

    fn words(&mut self, words: &[u32]) -> io::Result<()> {
        words
            .iter()
            .try_for_each(|word| self.file.write_all(&word.to_le_bytes()))
    }
}

//! Holds the emulator's answers against those in a capture. Order counts within a worker's queue
//! pair (for UDP, its slot) and is free between them.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::net::Ipv4Addr;
use std::path::Path;

use serde::Serialize;

use super::fields::{Answer, ICRC};
use crate::protocol::wire::switchml::MAX_SLOTS;
use crate::tools::capture::{self, Reader};

/// The answers whose order counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Stream {
    /// The worker that they go to.
    pub worker: Ipv4Addr,
    /// The worker's QPN, over RoCE.
    pub qpn: Option<u32>,
    /// The slot, over UDP.
    pub slot: Option<u32>,
}

/// Where one stream first goes wrong.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Difference {
    /// The stream.
    #[serde(flatten)]
    pub stream: Stream,
    /// Which of its answers, from 1.
    pub answer: u64,
    /// How that answer differs.
    #[serde(flatten)]
    pub cause: Cause,
}

/// How an answer differs. A `frame` is its number in the capture, from 1 as in Wireshark.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "cause", rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Cause {
    /// Both sent it, and this is the first field in which they disagree.
    Field {
        frame: u64,
        field: String,
        emulator: String,
        capture: String,
    },
    /// Only the emulator sent it.
    Missing,
    /// Only the capture has it.
    Extra { frame: u64 },
}

/// The outcome of a comparison.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Report {
    /// The answers that agree, not counting any after a difference in their stream.
    pub matched: u64,
    /// The streams that either side has.
    pub streams: usize,
    /// The first difference of each stream that has one, in the order that the emulator met them.
    pub differences: Vec<Difference>,
}

#[derive(Default)]
struct Progress {
    awaited: VecDeque<(u64, Vec<u8>)>,
    matched: u64,
    has_differed: bool,
}

/// Why a capture cannot be compared with.
#[derive(Debug, thiserror::Error)]
pub enum CaptureError {
    /// It cannot be read to its end.
    #[error(transparent)]
    Read(#[from] capture::Error),
    /// The answer with this frame number was not captured whole.
    #[error("frame {0} is cut short: capture again with no snap length")]
    CutShort(u64),
}

/// Give it the emulator's frames with [`check`](Self::check), then [`finish`](Self::finish).
pub struct Comparison {
    switch: Ipv4Addr,
    ignore_icrc: bool,
    streams: BTreeMap<Stream, Progress>,
    differences: Vec<Difference>,
}

impl Comparison {
    /// A comparison with the answers from `switch` in the capture at `path`. Other frames are
    /// passed over, so the capture may hold both directions.
    pub fn with_capture(
        path: &Path,
        switch: Ipv4Addr,
        ignore_icrc: bool,
    ) -> Result<Self, CaptureError> {
        let mut comparison = Self {
            switch,
            ignore_icrc,
            streams: BTreeMap::new(),
            differences: Vec::new(),
        };
        let (mut reader, mut number) = (Reader::open(path)?, 0);
        while let Some(frame) = reader.next_frame()? {
            number += 1;
            if let Some((stream, _)) = comparison.answer(frame.data) {
                if frame.is_truncated() {
                    return Err(CaptureError::CutShort(number));
                }
                let awaited = &mut comparison.streams.entry(stream).or_default().awaited;
                awaited.push_back((number, frame.data.to_vec()));
            }
        }
        Ok(comparison)
    }

    /// Takes the emulator's next frame.
    pub fn check(&mut self, frame: &[u8]) {
        let Some((stream, ours)) = self.answer(frame) else {
            return;
        };
        let progress = self.streams.entry(stream).or_default();
        if progress.has_differed {
            return;
        }
        let cause = match progress.awaited.pop_front() {
            Some((number, theirs)) => {
                let theirs = Answer::cut(&theirs).expect("it was cut when it was taken");
                first_difference(&ours, &theirs, number, self.ignore_icrc)
            }
            None => Some(Cause::Missing),
        };
        match cause {
            Some(cause) => self.differences.push(progress.differ(stream, cause)),
            None => progress.matched += 1,
        }
    }

    /// Ends the comparison.
    pub fn finish(mut self) -> Report {
        for (&stream, progress) in &mut self.streams {
            if let (Some(&(frame, _)), false) = (progress.awaited.front(), progress.has_differed) {
                self.differences
                    .push(progress.differ(stream, Cause::Extra { frame }));
            }
        }
        Report {
            matched: self.streams.values().map(|stream| stream.matched).sum(),
            streams: self.streams.len(),
            differences: self.differences,
        }
    }

    fn answer<'a>(&self, frame: &'a [u8]) -> Option<(Stream, Answer<'a>)> {
        let answer = Answer::cut(frame)?;
        let stream = Stream {
            worker: answer.address("IP destination")?,
            qpn: answer.number("BTH QPN"),
            slot: answer.number("set and slot").map(|n| n % MAX_SLOTS as u32),
        };
        (answer.address("IP source")? == self.switch).then_some((stream, answer))
    }
}

impl Progress {
    fn differ(&mut self, stream: Stream, cause: Cause) -> Difference {
        self.has_differed = true;
        Difference {
            stream,
            answer: self.matched + 1,
            cause,
        }
    }
}

/// A length or a checksum is blamed only if nothing else differs. Up to the first other field that
/// does, both frames have the same layout.
fn first_difference(
    ours: &Answer,
    theirs: &Answer,
    frame: u64,
    ignore_icrc: bool,
) -> Option<Cause> {
    let values = ours.values().max(theirs.values());
    let pairs = ours.fields(values).zip(theirs.fields(values));
    let differing =
        pairs.filter(|(a, b)| a != b && b.is_recorded() && !(ignore_icrc && a.name == ICRC));
    let (emulator, capture) = differing.min_by_key(|(field, _)| field.is_derived())?;
    Some(Cause::Field {
        frame,
        field: emulator.label(),
        emulator: emulator.to_string(),
        capture: capture.to_string(),
    })
}

impl fmt::Display for Difference {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "worker {}", self.stream.worker)?;
        if let Some(qpn) = self.stream.qpn {
            write!(out, ", queue pair {qpn}")?;
        }
        if let Some(slot) = self.stream.slot {
            write!(out, ", slot {slot}")?;
        }
        write!(out, ", answer {}: ", self.answer)?;
        match &self.cause {
            Cause::Field {
                frame,
                field,
                emulator,
                capture,
            } => {
                write!(out, "{field} is {emulator} from the emulator ")?;
                write!(out, "and {capture} in frame {frame} of the capture")?;
                if field == ICRC {
                    write!(out, " (a Tofino's is stale: try --ignore-icrc)")?;
                }
                Ok(())
            }
            Cause::Missing => write!(out, "the emulator sent it and the capture lacks it"),
            Cause::Extra { frame } => {
                write!(
                    out,
                    "it is frame {frame} of the capture, and the emulator did not send it"
                )
            }
        }
    }
}

impl Report {
    /// Whether there were answers, and all of them agree.
    pub fn agrees(&self) -> bool {
        self.matched > 0 && self.differences.is_empty()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (matched, streams, differing) = (self.matched, self.streams, self.differences.len());
        match self.differences.first() {
            None if matched == 0 => write!(out, "nothing to compare: neither side has an answer"),
            None => write!(out, "all answers agree: {matched}, in {streams} stream(s)"),
            Some(first) => write!(
                out,
                "{differing} of {streams} stream(s) differ, first at {first}"
            ),
        }
    }
}

//! Logs that cost lines and never service: nothing a peer does can fill a disk, and nothing that
//! befalls standard error can hold up a thread.

use std::collections::HashMap;
use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError, mpsc};
use std::time::{Duration, Instant};

use tracing::callsite::Identifier;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::Context;

/// The lines that one statement may log at once.
const BURST: u32 = 64;
/// After those, it may log one in this time.
const INTERVAL: Duration = Duration::from_secs(1);

static SUPPRESSED: AtomicU64 = AtomicU64::new(0);

/// Limits each statement that logs at `INFO` or above by itself, so that one cannot drown another.
#[derive(Debug, Default)]
pub struct RateLimit {
    /// When each statement will have paid for the lines that it has logged.
    paid_at: Mutex<HashMap<Identifier, Instant>>,
}

impl<S: Subscriber> Layer<S> for RateLimit {
    fn event_enabled(&self, event: &Event<'_>, _: Context<'_, S>) -> bool {
        if *event.metadata().level() > Level::INFO {
            return true;
        }
        let now = Instant::now();
        let mut paid_at = self.paid_at.lock().unwrap_or_else(PoisonError::into_inner);
        let paid_at = paid_at.entry(event.metadata().callsite()).or_insert(now);
        let is_allowed = *paid_at <= now + (BURST - 1) * INTERVAL;
        match is_allowed {
            true => *paid_at = now.max(*paid_at) + INTERVAL,
            false => _ = SUPPRESSED.fetch_add(1, Relaxed),
        }
        is_allowed
    }
}

/// Writes lines on a thread of its own, and loses those that cannot be written or queued.
#[derive(Clone, Debug)]
pub struct Scribe(mpsc::SyncSender<Note>);

#[derive(Debug)]
enum Note {
    Line(Vec<u8>),
    /// Dropped when all before it have been written.
    Mark {
        _passed: mpsc::Sender<()>,
    },
}

impl Scribe {
    /// Starts the thread.
    pub fn new(mut out: impl Write + Send + 'static) -> io::Result<Self> {
        let (notes, queue) = mpsc::sync_channel(4096);
        let write = move |note| match note {
            Note::Line(line) if out.write_all(&line).is_err() => {
                _ = SUPPRESSED.fetch_add(1, Relaxed)
            }
            _ => {}
        };
        let thread = std::thread::Builder::new().name("log".into());
        thread.spawn(move || queue.iter().for_each(write))?;
        Ok(Self(notes))
    }

    /// Waits a moment for what is queued to be written.
    pub fn finish(&self) {
        let (_passed, passing) = mpsc::channel();
        if self.0.try_send(Note::Mark { _passed }).is_ok() {
            let _ = passing.recv_timeout(Duration::from_secs(1));
        }
    }
}

impl Write for Scribe {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.0.try_send(Note::Line(line.into())).is_err() {
            SUPPRESSED.fetch_add(1, Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Logs how many lines have been left out since the last call, if any have.
pub fn report_suppressed() {
    let lines = SUPPRESSED.swap(0, Relaxed);
    if lines > 0 {
        tracing::warn!(
            lines,
            "log lines were left out, to limit their rate or because the log took no more"
        );
    }
}

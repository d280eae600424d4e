//! A limit on the rate of log lines, so that nothing a peer does can fill a disk.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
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

/// Logs how many lines have been left out since the last call, if any have.
pub fn report_suppressed() {
    let lines = SUPPRESSED.swap(0, Relaxed);
    if lines > 0 {
        tracing::warn!(lines, "log lines were left out, to limit their rate");
    }
}

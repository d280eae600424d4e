//! When to ask the switch what became of some requests.
//!
//! A probe is small and never causes data to be sent needlessly, so it may go early. Round trips
//! are measured on probes, because an answer also waits for the slowest rank.

use std::time::Duration;

/// The least wait on a path that is losing packets.
const FLOOR_UNDER_LOSS: Duration = Duration::from_micros(300);
/// The least wait on a clean path: longer than a scheduler tick, so that a busy host sends none.
const FLOOR: Duration = Duration::from_millis(10);
/// The longest wait.
const CEILING: Duration = Duration::from_millis(100);
/// How long a path counts as losing packets after it lost one.
const LOSS_MEMORY: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Prober {
    /// The id of the latest probe.
    sent: u32,
    /// When it went, until its report comes.
    outstanding: Option<Duration>,
    /// Whether there is evidence of loss that no probe has asked about.
    urgent: bool,
    /// The later of the last progress and the last probe.
    since: Duration,
    backoff: u32,
    /// The smoothed round trip and its variation (RFC 6298).
    round_trip: Option<(Duration, Duration)>,
    lossy_until: Duration,
}

impl Prober {
    pub fn sent(&self) -> u32 {
        self.sent
    }

    /// The oldest request is another one.
    #[inline]
    pub fn progress(&mut self, now: Duration) {
        (self.since, self.backoff) = (now, 0);
    }

    /// Something was lost: ask as soon as no probe is under way.
    pub fn lose(&mut self, now: Duration) {
        self.urgent = true;
        self.lossy_until = now + LOSS_MEMORY;
    }

    /// The path has been mended, so no probe is under way: ask at once.
    pub fn hasten(&mut self) {
        (self.urgent, self.outstanding) = (true, None);
    }

    /// Nothing is unanswered.
    pub fn rest(&mut self) {
        (self.urgent, self.outstanding) = (false, None);
    }

    #[inline]
    pub fn due(&self) -> Duration {
        if self.urgent && self.outstanding.is_none() {
            return Duration::ZERO;
        }
        let floor = if self.since < self.lossy_until {
            FLOOR_UNDER_LOSS
        } else {
            FLOOR
        };
        let measured = self
            .round_trip
            .map_or(FLOOR, |(mean, variation)| mean + 2 * variation);
        let since = self
            .outstanding
            .filter(|_| self.urgent)
            .unwrap_or(self.since);
        since + (measured.max(floor) * (1 << self.backoff)).min(CEILING)
    }

    /// Gives the id of a probe that goes now.
    pub fn send(&mut self, now: Duration) -> u32 {
        self.backoff = (self.backoff + 1).min(10);
        (self.urgent, self.outstanding, self.since) = (false, Some(now), now);
        self.sent = self.sent.checked_add(1).unwrap_or(1);
        self.sent
    }

    /// Takes the report on probe `id`. If `requests_lost`, they go again now, and the next probe
    /// checks on them.
    pub fn report(&mut self, now: Duration, id: u32, requests_lost: bool) {
        if requests_lost {
            self.lossy_until = now + LOSS_MEMORY;
            self.since = now;
        }
        let Some(sent_at) = self.outstanding.take_if(|_| id == self.sent) else {
            return;
        };
        let sample = now.saturating_sub(sent_at);
        self.round_trip = Some(match self.round_trip {
            None => (sample, sample / 2),
            Some((mean, variation)) => (
                (7 * mean + sample) / 8,
                (3 * variation + mean.abs_diff(sample)) / 4,
            ),
        });
    }
}

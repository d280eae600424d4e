//! The one way to wait, for workers, the switch and shared memory: poll while that is seen to pay,
//! and otherwise sleep.
//!
//! Yielding between polls is fastest while every thread that can run is a waiter. It has two ways to
//! fail. Beside a thread that computes, each yield gives away a whole time slice. And between the
//! scheduler's groups, as after `setsid`, it gives away nothing, so the poller holds the core that
//! its peer needs. Sleeping is never much slower than the best, so either sign turns polling off for
//! a while that makes its cost small.

use std::time::{Duration, Instant};

/// The longest that a wait polls.
const POLL_FOR: Duration = Duration::from_micros(200);
/// A yield that returns this soon found nothing else to run.
const NO_SWITCH: Duration = Duration::from_nanos(1200);
/// The time between two yields, while those find nothing else to run.
const SPIN_FOR: Duration = Duration::from_micros(2);
/// A yield that takes this long has lost a time slice.
const SLICE: Duration = Duration::from_micros(1500);
/// About what a sleep costs, and so what a wait saves by ending without one.
const WAKING: Duration = Duration::from_micros(20);
/// Polling stays off for so many times what it has just cost, doubling while it keeps failing.
const LEAST_PENALTY: u32 = 16;
const MOST_PENALTY: u32 = 512;
const LONGEST_OFF: Duration = Duration::from_secs(4);

/// One thread's way of waiting. It says when there has been [`progress`](Self::progress), and between
/// polls that find nothing it asks whether to [`linger`](Self::linger).
#[derive(Debug)]
pub struct Waiter {
    /// When the present wait began to poll.
    since: Option<Instant>,
    /// Whether it has given up polling.
    is_over: bool,
    /// Whether the last yield found nothing else to run.
    is_alone: bool,
    yielded_at: Instant,
    /// What polling last cost in vain, less what it has saved since.
    debt: Duration,
    penalty: u32,
    off_until: Instant,
}

impl Default for Waiter {
    fn default() -> Self {
        let now = Instant::now();
        Self {
            since: None,
            is_over: false,
            is_alone: true,
            yielded_at: now,
            debt: Duration::ZERO,
            penalty: 0,
            off_until: now,
        }
    }
}

impl Waiter {
    /// Ends a wait.
    #[inline]
    pub fn progress(&mut self) {
        if self.since.take().is_some() && !self.is_over {
            self.debt = self.debt.saturating_sub(WAKING);
        }
        self.is_over = false;
    }

    /// Whether the present wait has given up polling.
    #[inline]
    pub fn is_sleepy(&self) -> bool {
        self.is_over
    }

    /// After a poll at `now`: lets a moment pass and says to poll again, or says to sleep.
    #[inline]
    pub fn linger(&mut self, now: Instant) -> bool {
        self.linger_by(now, || {
            let before = Instant::now();
            std::thread::yield_now();
            before.elapsed()
        })
    }

    #[inline]
    fn linger_by(&mut self, now: Instant, timed_yield: impl FnOnce() -> Duration) -> bool {
        self.is_over |= now < self.off_until;
        if self.is_over {
            return false;
        }
        let since = *self.since.get_or_insert(now);
        if self.is_alone && now < since.max(self.yielded_at) + SPIN_FOR {
            std::hint::spin_loop();
        } else if now <= since + POLL_FOR {
            let lost = timed_yield();
            (self.is_alone, self.yielded_at) = (lost < NO_SWITCH, now + lost);
            if lost > SLICE {
                self.give_up(now + lost, lost);
            }
        } else if self.is_alone {
            self.give_up(now, POLL_FOR);
        } else {
            // Other threads had the time, so it was not wasted.
            self.is_over = true;
        }
        true
    }

    fn give_up(&mut self, now: Instant, cost: Duration) {
        // Once may be chance.
        self.penalty = match self.debt > cost / 4 {
            true => (2 * self.penalty).clamp(LEAST_PENALTY, MOST_PENALTY),
            false => 0,
        };
        self.off_until = now + (self.penalty * cost).min(LONGEST_OFF);
        (self.debt, self.is_over) = (cost, true);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const US: Duration = Duration::from_micros(1);

    /// Makes waits that take `wait` for `span`, on a made-up clock where a yield takes `yields`.
    /// Gives the share of the time that went on polling, and the share of the waits that slept.
    fn run(state: &mut (Waiter, Instant), span: u32, wait: u32, yields: Duration) -> (f64, f64) {
        let (waiter, now) = state;
        let (began, mut polled, mut slept, mut waits) = (*now, Duration::ZERO, 0, 0);
        while *now < began + Duration::from_secs(span.into()) {
            let (start, end) = (*now, *now + wait * US);
            let step = std::cell::Cell::new(US);
            let timed_yield = || {
                step.set(yields);
                yields
            };
            while *now < end && waiter.linger_by(*now, timed_yield) {
                *now += step.replace(US);
            }
            polled += *now - start;
            (slept, waits) = (slept + u32::from(*now < end), waits + 1);
            *now = end.max(*now);
            waiter.progress();
        }
        (
            polled.div_duration_f64(*now - began),
            f64::from(slept) / f64::from(waits),
        )
    }

    #[test]
    fn it_polls_on_idle_cores_and_sleeps_where_polling_is_a_loss() {
        let state = &mut (Waiter::default(), Instant::now());
        // On a core of its own, and among other waiters.
        assert_eq!(run(state, 1, 50, US).1, 0.0);
        assert_eq!(run(state, 1, 50, 10 * US).1, 0.0);
        // Beside a thread that computes, and for a while after that has ended.
        assert!(run(state, 20, 50, 4000 * US).0 < 0.01);
        run(state, 3, 50, US);
        assert_eq!(run(state, 1, 50, US).1, 0.0);
        // When what it waits for needs its core, or is far away.
        assert!(run(state, 1, 300, US).0 < 0.01);
    }
}

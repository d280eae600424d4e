//! The result of started work, in time.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::error::Error;

/// What work returned, or how it panicked.
pub(super) type Ending<T> = std::thread::Result<Result<T, Error>>;

/// Work that a group has started, and its result in time. Dropping it does not stop the work.
#[derive(Debug)]
#[must_use = "the result, and any error, come from `wait`"]
pub struct Handle<T>(Arc<(Mutex<Option<Ending<T>>>, Condvar)>);

impl<T> Handle<T> {
    /// Two handles on one result: one to give away, and one to [`set`](Self::set).
    pub(super) fn pair() -> (Self, Self) {
        let shared = Arc::default();
        (Self(Arc::clone(&shared)), Self(shared))
    }

    pub(super) fn set(&self, ending: Ending<T>) {
        *self.lock() = Some(ending);
        self.0.1.notify_all();
    }

    fn lock(&self) -> MutexGuard<'_, Option<Ending<T>>> {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        self.lock().is_some()
    }

    /// Waits at most `timeout` for the work to end, and says whether it has.
    pub fn wait_for(&self, timeout: Duration) -> bool {
        let waited = (self.0.1).wait_timeout_while(self.lock(), timeout, |ending| ending.is_none());
        waited.unwrap_or_else(PoisonError::into_inner).0.is_some()
    }

    /// Waits for the work to end, and gives its result. If it panicked, so does this.
    pub fn wait(self) -> Result<T, Error> {
        while !self.wait_for(Duration::from_secs(3600)) {}
        let ending = self.lock().take().expect("it has ended");
        ending.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

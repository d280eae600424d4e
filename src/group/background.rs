//! Collectives that run on a thread of their own, in the order in which they were started.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use super::{Error, Group};

type Task = Box<dyn FnOnce(&mut Group) + Send>;

/// A value that one thread sets and another awaits.
#[derive(Debug)]
struct Watched<T>(Mutex<T>, Condvar);

impl<T> Watched<T> {
    fn new(value: T) -> Arc<Self> {
        Arc::new(Self(Mutex::new(value), Condvar::new()))
    }

    fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change(&self, change: impl FnOnce(&mut T)) {
        change(&mut self.lock());
        self.1.notify_all();
    }

    /// Says whether `is_so` came true within `wait`.
    fn wait(&self, wait: Duration, is_so: impl Fn(&T) -> bool) -> bool {
        let waited = self
            .1
            .wait_timeout_while(self.lock(), wait, |value| !is_so(value));
        !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }
}

/// Work that a group has started, and its result in time. Dropping it does not stop the work.
#[derive(Debug)]
#[must_use = "the result, and any error, come from `wait`"]
pub struct Handle<T>(Arc<Watched<Option<Ending<T>>>>);

/// What work returned, or how it panicked.
type Ending<T> = std::thread::Result<Result<T, Error>>;

impl<T> Handle<T> {
    pub(super) fn failed(error: Error) -> Self {
        Self(Watched::new(Some(Ok(Err(error)))))
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        self.0.lock().is_some()
    }

    /// Waits at most `timeout` for the work to end, and says whether it has.
    pub fn wait_for(&self, timeout: Duration) -> bool {
        self.0.wait(timeout, Option::is_some)
    }

    /// Waits for the work to end, and gives its result. If it panicked, so does this.
    pub fn wait(self) -> Result<T, Error> {
        while !self.wait_for(Duration::from_secs(3600)) {}
        let outcome = self.0.lock().take().expect("it has ended");
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

pub(super) struct Background {
    running: Option<(mpsc::Sender<Task>, JoinHandle<()>)>,
    unfinished: Arc<Watched<usize>>,
}

impl Background {
    /// Starts a thread that runs tasks on `group`.
    pub fn spawn(mut group: Group) -> Self {
        let (tasks, queue) = mpsc::channel::<Task>();
        let thread = std::thread::Builder::new().name("aggswitch".into());
        let thread = thread.spawn(move || queue.iter().for_each(|task| task(&mut group)));
        Self {
            running: Some((tasks, thread.expect("a thread for collectives"))),
            unfinished: Watched::new(0),
        }
    }

    pub fn start<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Group) -> Result<T, Error> + Send + 'static,
    ) -> Handle<T> {
        let (result, unfinished) = (Watched::new(None), Arc::clone(&self.unfinished));
        let handle = Handle(Arc::clone(&result));
        *unfinished.lock() += 1;
        let task = move |group: &mut Group| {
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(group)));
            if outcome.is_err() {
                // The calls that it did not make would pair later ones with the wrong ones.
                group.canceller().cancel();
            }
            unfinished.change(|count| *count -= 1);
            result.change(|result| *result = Some(outcome));
        };
        let (tasks, _) = self.running.as_ref().expect("until it is dropped");
        tasks
            .send(Box::new(task))
            .expect("the thread outlives its queue");
        handle
    }

    /// Says whether all work ended within `wait`.
    pub fn wait_until_idle(&self, wait: Duration) -> bool {
        self.unfinished.wait(wait, |&count| count == 0)
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        if let Some((tasks, thread)) = self.running.take() {
            drop(tasks);
            // A task may own the last reference to its own group.
            if thread.thread().id() != std::thread::current().id() {
                let _ = thread.join();
            }
        }
    }
}

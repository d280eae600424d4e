//! One rank of a job, for any Python thread to call.

use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};
use std::time::Duration;

use aggswitch::collective::{Call, Collective};
use aggswitch::control::Secret;
use aggswitch::group::Canceller;
use aggswitch::port::fork;
use aggswitch::{Config, DataType, Error, Group};
use pyo3::prelude::*;

use crate::errors::{exception, invalid};
use crate::memory::{Memory, lend};
use crate::signals;

/// A century stands for no timeout.
const LONGEST_TIMEOUT: f64 = 100.0 * 365.0 * 86400.0;

/// One rank of a job. `aggswitch.Group` is its public face.
#[pyclass(frozen, module = "aggswitch._native")]
pub struct Member {
    /// Until it has left. No thread waits for this lock while it holds the GIL.
    group: Mutex<Option<Group>>,
    canceller: Canceller,
    generation: u64,
    #[pyo3(get)]
    rank: usize,
    #[pyo3(get)]
    workers: usize,
}

#[pymethods]
impl Member {
    #[new]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn join(
        py: Python<'_>,
        switch: Option<String>,
        job: Option<String>,
        rank: Option<i64>,
        workers: Option<i64>,
        transport: Option<&str>,
        token: Option<&str>,
        secret: Option<&str>,
        timeout: Option<f64>,
        is_agreed: bool,
    ) -> PyResult<Self> {
        let rank = rank.map(|rank| fit("rank", rank)).transpose()?;
        let workers = workers.map(|count| fit("workers", count)).transpose()?;
        let config = match (&job, rank, workers) {
            (Some(job), Some(rank), Some(workers)) if is_agreed => {
                Config::from_env_as(job, rank, workers)
            }
            _ => py.detach(|| Config::from_env_or(rank, workers)),
        };
        let mut config = config.map_err(exception)?;
        config.switches = switch.unwrap_or(config.switches);
        config.job = job.unwrap_or(config.job);
        config.token = token.map_or(config.token, Secret::new);
        config.secret = secret.map_or(config.secret, Secret::new);
        config.timeout = timeout.map_or(Ok(config.timeout), duration)?;
        config.transport = (transport.map_or(Ok(config.transport), str::parse)).map_err(invalid)?;
        config.interrupt = Some(signals::interrupt());
        let group = py.detach(|| Group::join(&config)).map_err(exception)?;
        Ok(Self {
            canceller: group.canceller(),
            generation: fork::generation(),
            rank: group.rank(),
            workers: group.workers(),
            group: Mutex::new(Some(group)),
        })
    }

    /// Runs a collective. With no `output`, the result replaces `input`.
    #[expect(clippy::too_many_arguments, reason = "a call's fields, unboxed")]
    fn run(
        &self,
        collective: &str,
        dtype: &str,
        op: &str,
        wire: &str,
        root: i64,
        input: &Bound<'_, PyAny>,
        output: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        let py = input.py();
        let (input, output) = (Memory::new(input)?, output.map(Memory::new).transpose()?);
        let collective = Collective::ALL
            .into_iter()
            .find(|known| known.name() == collective)
            .ok_or_else(|| invalid(format!("{collective:?} is not a collective")))?;
        let dtype: DataType = dtype.parse().map_err(invalid)?;
        let (elements, (blocks, _)) = (input.len() / dtype.size(), collective.blocks(self.workers));
        if !elements.is_multiple_of(blocks) {
            return Err(invalid(format!(
                "{collective} cannot share {elements} elements evenly among {blocks} ranks"
            )));
        }
        let call = Call {
            op: op.parse().map_err(invalid)?,
            wire: match wire {
                // Parsing allocates.
                "exact" => Default::default(),
                _ => wire.parse().map_err(invalid)?,
            },
            root: fit("root", root)?,
            ..Call::new(collective, dtype, (elements / blocks) as u64)
        };
        let output = output.as_ref().unwrap_or(&input);
        let mut is_counted = false;
        let outcome = self.with_group(py, |group| {
            lend(collective, &input, output, |buffers| {
                is_counted = true;
                group.run(call, buffers)
            })
        });
        outcome.inspect_err(|error| _ = error.value(py).setattr("_is_counted", is_counted))
    }

    /// Counts a call that was refused before it came here.
    fn refuse(&self, py: Python<'_>) {
        let _ = self.with_group(py, |group| Ok(group.refuse()));
    }

    fn set_timeout(&self, py: Python<'_>, seconds: f64) -> PyResult<()> {
        let timeout = duration(seconds)?;
        self.with_group(py, |group| group.set_timeout(timeout))
    }

    /// Ends the job for every rank.
    fn abort(&self, py: Python<'_>, reason: String) {
        if self.is_inherited() {
            return;
        }
        self.canceller.abort(reason);
        // The call that finds the job over tells the others: the one that is running, or this.
        if let Some(group) = self.try_lock().as_deref_mut().and_then(Option::as_mut) {
            let _ = py.detach(|| group.barrier());
        }
    }

    /// Leaves the job. A collective that is running fails.
    fn leave(&self, py: Python<'_>) {
        if self.is_inherited() {
            return;
        }
        if self.try_lock().is_none() {
            self.canceller.abort("the group was closed in a collective");
            if signals::in_handler() {
                return;
            }
        }
        py.detach(|| drop(self.lock().take()));
    }
}

impl Member {
    fn is_inherited(&self) -> bool {
        self.generation != fork::generation()
    }

    fn lock(&self) -> MutexGuard<'_, Option<Group>> {
        self.group.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn try_lock(&self) -> Option<MutexGuard<'_, Option<Group>>> {
        match self.group.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    /// Runs `work` on this thread, without the GIL.
    fn with_group(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut Group) -> Result<(), Error> + Send,
    ) -> PyResult<()> {
        // In both cases the lock may have a holder that will never go on.
        if self.is_inherited() {
            return Err(invalid("a forked child cannot use its parent's group"));
        } else if signals::in_handler() && self.try_lock().is_none() {
            return Err(invalid(
                "a signal handler cannot use the group whose collective it interrupted",
            ));
        }
        let closed = || Error::Invalid("the group is closed".into());
        py.detach(|| work(self.lock().as_mut().ok_or_else(closed)?))
            .map_err(exception)
    }
}

fn fit<T: TryFrom<i64>>(name: &str, number: i64) -> PyResult<T> {
    T::try_from(number).map_err(|_| invalid(format!("{name} cannot be {number}")))
}

fn duration(seconds: f64) -> PyResult<Duration> {
    match seconds > 0.0 {
        true => Ok(Duration::from_secs_f64(seconds.min(LONGEST_TIMEOUT))),
        false => Err(invalid(format!(
            "a timeout is a positive number of seconds, not {seconds}"
        ))),
    }
}

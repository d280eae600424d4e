//! Jobs whose ranks meet through an exchange of Python's, on embedded shards.

use std::sync::{Mutex, PoisonError};

use aggswitch::{Config, Error, shards};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::errors::{exception, invalid};
use crate::member::{Member, duration};

/// What the ranks of a job have agreed.
#[pyclass(frozen, module = "aggswitch._native")]
pub struct Meeting {
    config: Mutex<Option<Config>>,
    #[pyo3(get)]
    job: String,
    #[pyo3(get)]
    switches: String,
    /// Where the other ranks can reach this one, if that is known.
    #[pyo3(get)]
    address: Option<String>,
}

/// Ours, or what the exchange raised.
struct Failure(PyErr);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(exception(error))
    }
}

#[pymethods]
impl Meeting {
    /// `exchange` takes this rank's bytes, and gives every rank's.
    #[new]
    fn meet(
        py: Python<'_>,
        rank: usize,
        workers: usize,
        landmark: &str,
        exchange: Py<PyAny>,
    ) -> PyResult<Self> {
        let exchange = |own: &[u8]| {
            Python::attach(|py| exchange.call1(py, (PyBytes::new(py, own),))?.extract(py))
                .map_err(Failure)
        };
        let meeting = py.detach(|| shards::meet(rank, workers, landmark, exchange));
        let meeting = meeting.map_err(|Failure(error)| error)?;
        Ok(Self {
            job: meeting.config.job.clone(),
            switches: meeting.config.switches.clone(),
            address: meeting.address.map(|address| address.to_string()),
            config: Mutex::new(Some(meeting.config)),
        })
    }

    /// Joins the job, and returns when all its ranks have.
    fn join(&self, py: Python<'_>, timeout: f64) -> PyResult<Member> {
        let config = self
            .config
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .take();
        Member::join(
            py,
            config.ok_or_else(|| invalid("it has been joined"))?,
            Some(timeout),
        )
    }
}

/// Whether this process runs a shard.
#[pyfunction]
pub fn runs_shard() -> bool {
    shards::is_running()
}

/// Waits at most `seconds` for the jobs on this process's shard to end, and stops it.
#[pyfunction]
pub fn outstay(py: Python<'_>, seconds: f64) -> PyResult<()> {
    let (patience, interrupt) = (duration(seconds)?, crate::signals::interrupt());
    py.detach(|| shards::outstay(patience, &*interrupt.0));
    crate::signals::take_raised().map_or(Ok(()), Err)
}

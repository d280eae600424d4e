//! A switch inside the Python process.

use std::sync::{Mutex, MutexGuard, PoisonError};

use aggswitch::Server;
use aggswitch::control::Secret;
use aggswitch::server::ServerOptions;
use pyo3::prelude::*;

use crate::errors::invalid;

/// A UDP switch on threads of this process, until it is closed.
///
/// It listens on `listen`, an IPv4 address and a port (0 for any). Beyond loopback it needs a `token`.
#[pyclass(frozen, module = "aggswitch")]
pub struct Switch {
    server: Mutex<Option<Server>>,
    /// Where workers join, as `HOST:PORT`.
    #[pyo3(get)]
    address: String,
}

#[pymethods]
impl Switch {
    #[new]
    #[pyo3(signature = (listen = "127.0.0.1:0", *, token = None))]
    fn start(py: Python<'_>, listen: &str, token: Option<&str>) -> PyResult<Self> {
        let not_an_address = |_| invalid(format!("{listen:?} is not an IPv4 address and a port"));
        let options = ServerOptions {
            listen: listen.parse().map_err(not_an_address)?,
            token: token.and_then(Secret::new),
            ..ServerOptions::default()
        };
        if options.token.is_none() && !options.listen.ip().is_loopback() {
            return Err(invalid(format!("listening on {listen} needs a token")));
        }
        let server = py.detach(|| Server::start(options))?;
        Ok(Self {
            address: server.address().to_string(),
            server: Mutex::new(Some(server)),
        })
    }

    /// Whether a job is forming or running.
    fn has_jobs(&self) -> bool {
        self.server().as_ref().is_some_and(Server::has_jobs)
    }

    /// Stops the switch, which ends its jobs.
    fn close(&self, py: Python<'_>) {
        let server = self.server().take();
        py.detach(|| drop(server));
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyAny>) {
        self.close(_exception.py());
    }
}

impl Switch {
    fn server(&self) -> MutexGuard<'_, Option<Server>> {
        self.server.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

//! Rust's errors as the exceptions of `aggswitch._errors`.

use std::fmt::Display;

use aggswitch::Error;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

mod class {
    pyo3::import_exception!(aggswitch._errors, Error);
    pyo3::import_exception!(aggswitch._errors, MismatchError);
    pyo3::import_exception!(aggswitch._errors, PeerError);
    pyo3::import_exception!(aggswitch._errors, RefusedError);
    pyo3::import_exception!(aggswitch._errors, SwitchError);
    pyo3::import_exception!(aggswitch._errors, Timeout);
}

/// The exception for an argument that is wrong.
pub fn invalid(why: impl Display) -> PyErr {
    PyValueError::new_err(why.to_string())
}

/// The exception for `error`, or the one that a signal handler raised to cause it.
pub fn exception(error: Error) -> PyErr {
    let text = error.to_string();
    crate::signals::take_raised().unwrap_or_else(|| match error {
        Error::Invalid(_) => invalid(text),
        Error::Refused(_) => class::RefusedError::new_err(text),
        Error::Switch(_) => class::SwitchError::new_err(text),
        Error::Peer { rank, .. } => class::PeerError::new_err((text, rank)),
        Error::Mismatch(_) => class::MismatchError::new_err(text),
        Error::Timeout { waiting_for, .. } => class::Timeout::new_err((text, waiting_for)),
        _ => class::Error::new_err(text),
    })
}

//! Runs Python's signal handlers during a call that waits, so that Ctrl-C stops it.

use std::cell::Cell;
use std::sync::Arc;

use aggswitch::group::Interrupt;
use pyo3::prelude::*;

thread_local! {
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Gives up when a handler raises. [`take_raised`] then has the exception.
pub fn interrupt() -> Interrupt {
    Interrupt(Arc::new(|| {
        // Only the main thread runs handlers, so no other need wait for the GIL.
        if rustix::thread::gettid() != rustix::process::getpid() {
            return false;
        }
        let raised = Python::try_attach(|py| py.check_signals().err()).flatten();
        raised.map(|error| RAISED.set(Some(error))).is_some()
    }))
}

/// What a handler raised during this thread's last call.
pub fn take_raised() -> Option<PyErr> {
    RAISED.take()
}

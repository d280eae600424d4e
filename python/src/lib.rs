//! The native part of the Python package: a rank, a switch and the command line.
//!
//! It knows bytes and names. Arrays, tensors and futures are the Python code's.

mod errors;
mod member;
#[allow(unsafe_code)]
mod memory;
mod shards;
mod signals;
mod switch;

#[pyo3::pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        member::Member,
        shards::{Meeting, outstay, runs_shard},
        switch::Switch,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// Calls `work` in the default floating-point mode.
    #[pyfunction]
    fn in_default_float_mode<'py>(work: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let _mode = aggswitch::binding::DefaultMode::enter();
        work.call0()
    }

    /// Runs the `aggswitch` command, and gives its exit status.
    #[pyfunction]
    fn main(py: Python<'_>, args: Vec<OsString>) -> u8 {
        py.detach(|| aggswitch::cli::main(args))
    }
}

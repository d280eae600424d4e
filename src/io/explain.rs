//! Puts what was being done in front of a system call's error.

use std::fmt::Display;
use std::io;

/// Adds context to an I/O error and keeps its kind.
pub(crate) trait Explain<T> {
    /// Turns the error into "`what`: error".
    fn explain(self, what: impl Display) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Explain<T> for Result<T, E> {
    fn explain(self, what: impl Display) -> io::Result<T> {
        self.map_err(|error| {
            let error = error.into();
            io::Error::new(error.kind(), format!("{what}: {error}"))
        })
    }
}

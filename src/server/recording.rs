//! A capture file that several threads write.

use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::data_plane::Tap;
use crate::io::Explain;
use crate::io::pcap::Writer;

/// The writer, or why it stopped. `None` once it is finished.
type State = Option<io::Result<Writer>>;

/// A capture that is being written.
#[derive(Clone)]
pub struct Recording(Arc<Mutex<State>>);

impl Recording {
    /// Starts a capture at `path`.
    pub(crate) fn create(path: &Path) -> io::Result<Self> {
        let writer = Writer::create(path).explain(format_args!("creating {}", path.display()))?;
        Ok(Self(Arc::new(Mutex::new(Some(Ok(writer))))))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A tap that writes to it.
    pub(crate) fn tap(&self) -> Tap {
        let recording = self.clone();
        Box::new(move |time, frame| recording.with_writer(|writer| writer.write(time, frame)))
    }

    /// Writes out what is buffered, so that the file can be read as it grows.
    pub fn flush(&self) {
        self.with_writer(Writer::flush);
    }

    /// Says whether the capture goes on.
    fn with_writer(&self, work: impl FnOnce(&mut Writer) -> io::Result<()>) -> bool {
        let mut state = self.state();
        let Some(Ok(writer)) = &mut *state else {
            return false;
        };
        if let Err(error) = work(writer) {
            tracing::error!(%error, "the capture has stopped");
            *state = Some(Err(error));
        }
        true
    }

    /// Ends the capture, and says whether all of it was written.
    pub fn finish(self) -> io::Result<()> {
        let state = self.state().take();
        state
            .map_or(Ok(()), |writer| writer?.finish())
            .explain("writing the capture")
    }
}

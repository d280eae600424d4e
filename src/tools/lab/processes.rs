//! Runs a rack's switches and ranks, and passes their output on in whole lines.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::sweeper::Sweeper;
use crate::io::netns::Namespace;
use crate::io::{Explain, spawn};

/// A line longer than this is passed on in pieces.
const LONGEST_LINE: u64 = 16 << 20;

/// Turns a process's exit status into its rank's, as a shell would give it.
pub type Verdict = Box<dyn FnOnce(ExitStatus) -> u8 + Send>;

enum Ended {
    Switch(ExitStatus),
    Rank(usize, u8),
}

/// The processes in a rack. Dropping this ends them all and passes on the last of their output.
pub struct Processes {
    sweeper: Option<Sweeper>,
    copiers: Vec<JoinHandle<io::Result<()>>>,
    ranks: usize,
    sender: Sender<Ended>,
    ended: Receiver<Ended>,
}

impl Processes {
    /// Starts with no processes, and the `sweeper` of their rack.
    pub fn new(sweeper: Sweeper) -> Self {
        let (sender, ended) = mpsc::channel();
        Self {
            sweeper: Some(sweeper),
            copiers: Vec::new(),
            ranks: 0,
            sender,
            ended,
        }
    }

    /// Starts a switch and waits for its first line of output, which says that it takes joins.
    /// All else that it prints goes to standard error.
    pub fn start_switch(&mut self, command: Command, namespace: &Namespace) -> io::Result<()> {
        let (mut child, mut output) = self.start(command, namespace)?;
        if output.skip_until(b'\n')? == 0 {
            let status = child.wait()?;
            return Err(io::Error::other(format!(
                "the switch did not start ({status})"
            )));
        }
        self.copy(output, io::stderr());
        self.watch(child, Ended::Switch);
        Ok(())
    }

    /// Starts the next rank.
    pub fn start_rank(
        &mut self,
        command: Command,
        namespace: &Namespace,
        verdict: Verdict,
    ) -> io::Result<()> {
        let (child, output) = self.start(command, namespace)?;
        let rank = self.ranks;
        self.ranks += 1;
        self.copy(output, io::stdout());
        self.watch(child, move |status| Ended::Rank(rank, verdict(status)));
        Ok(())
    }

    /// Waits for all ranks, but for no more than `grace` once one has failed. Gives 0, or the status
    /// of the first to fail.
    pub fn wait(mut self, grace: Duration) -> u8 {
        let mut failure: Option<(u8, Instant)> = None;
        while self.ranks > 0 {
            let patience =
                failure.map_or(Duration::MAX, |(_, at)| grace.saturating_sub(at.elapsed()));
            match self.ended.recv_timeout(patience) {
                Ok(Ended::Switch(status)) => tracing::warn!("a switch has stopped ({status})"),
                Ok(Ended::Rank(rank, status)) => {
                    self.ranks -= 1;
                    if status != 0 {
                        tracing::warn!("rank {rank} failed with status {status}");
                        failure.get_or_insert((status, Instant::now()));
                    }
                }
                Err(_) => {
                    tracing::warn!("ending the ranks that still run");
                    break;
                }
            }
        }
        failure.map_or(0, |(status, _)| status)
    }

    fn start(
        &mut self,
        mut command: Command,
        namespace: &Namespace,
    ) -> io::Result<(Child, impl BufRead + Send + use<>)> {
        let (output, output_end) = io::pipe()?;
        let (errors, errors_end) = io::pipe()?;
        command
            .stdin(Stdio::null())
            .stdout(output_end)
            .stderr(errors_end);
        let child = spawn::end_with_parent(namespace.contain(&mut command))
            .spawn()
            .explain(format_args!("cannot run {:?}", command.get_program()))?;
        self.copy(BufReader::new(errors), io::stderr());
        Ok((child, BufReader::new(output)))
    }

    fn watch(&self, mut child: Child, ended: impl FnOnce(ExitStatus) -> Ended + Send + 'static) {
        let sender = self.sender.clone();
        std::thread::spawn(move || {
            let status = child.wait().unwrap_or(ExitStatus::from_raw(libc::SIGKILL));
            sender.send(ended(status))
        });
    }

    /// `write_all` holds the lock on standard output or error, so lines cannot mix. If it fails, the
    /// pipe closes and the writer finds out as it would in a shell's pipeline.
    fn copy(
        &mut self,
        mut from: impl BufRead + Send + 'static,
        mut to: impl Write + Send + 'static,
    ) {
        self.copiers.push(std::thread::spawn(move || {
            let mut line = Vec::new();
            while from
                .by_ref()
                .take(LONGEST_LINE)
                .read_until(b'\n', &mut line)?
                > 0
            {
                if !line.ends_with(b"\n") && (line.len() as u64) < LONGEST_LINE {
                    line.push(b'\n');
                }
                to.write_all(&line)?;
                line.clear();
            }
            Ok(())
        }));
    }
}

impl Drop for Processes {
    fn drop(&mut self) {
        self.sweeper = None;
        for copier in self.copiers.drain(..) {
            let _ = copier.join();
        }
    }
}

/// An exit status as a shell gives it: the code, or 128 and the signal.
pub fn shell_status(status: ExitStatus) -> u8 {
    status
        .code()
        .unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8
}

//! Ends every process in a rack, daemons included, when the process that built it ends.
//!
//! A process cannot clean up after its own kill -9, so the sweeper is a second one. It waits for a pipe
//! to close, and knows the rack's processes by their network namespace. It holds those namespaces
//! open, so that none of their numbers can pass to another.

use std::collections::HashSet;
use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, PidfdFlags, Signal};

use super::Rack;
use crate::io::spawn;

/// How long a process has between SIGTERM and SIGKILL.
const PATIENCE: Duration = Duration::from_secs(3);

/// A running sweeper. Dropping it ends the rack's processes, and waits until they are gone.
#[derive(Debug)]
pub struct Sweeper(Child);

impl Sweeper {
    /// Starts `command`, which must call [`sweep`] with the numbers that this adds to its arguments.
    pub fn start(mut command: Command, rack: &Rack) -> io::Result<Self> {
        let hosts = rack.hosts().iter().map(|host| host.namespace());
        for namespace in hosts.chain([rack.namespace()]) {
            let number = spawn::inherit(&mut command, namespace)?;
            command.arg(number.to_string());
        }
        // Its own process group keeps it clear of a Ctrl-C, or a kill of the whole group.
        command
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null());
        command.spawn().map(Self)
    }
}

impl Drop for Sweeper {
    fn drop(&mut self) {
        // Waiting closes its standard input first.
        let _ = self.0.wait();
    }
}

/// Waits for the end of standard input, then ends every process in the namespaces open as `descriptors`.
pub fn sweep(descriptors: &[RawFd]) -> io::Result<()> {
    let mut namespaces = descriptors
        .iter()
        .map(|number| identity(&format!("/proc/self/fd/{number}")))
        .collect::<io::Result<HashSet<_>>>()?;
    // No rack is ever the sweeper's own network, whatever it was handed.
    namespaces.remove(&identity("/proc/self/ns/net")?);
    io::copy(&mut io::stdin(), &mut io::sink())?;

    let start = Instant::now();
    let mut asked = HashSet::new();
    // A process stuck in the kernel survives even SIGKILL, so there is an end to waiting.
    while start.elapsed() < 3 * PATIENCE {
        let mut any = false;
        for (pid, process) in members(&namespaces)? {
            any = true;
            // These fail only for a process that has just gone.
            if start.elapsed() > PATIENCE {
                let _ = rustix::process::pidfd_send_signal(process, Signal::KILL);
            } else if asked.insert(pid) {
                let _ = rustix::process::pidfd_send_signal(process, Signal::TERM);
            }
        }
        if !any {
            break;
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}

fn members(namespaces: &HashSet<(u64, u64)>) -> io::Result<impl Iterator<Item = (Pid, OwnedFd)>> {
    Ok(std::fs::read_dir("/proc")?.filter_map(|entry| {
        let number = entry.ok()?.file_name().to_str()?.parse().ok()?;
        let pid = Pid::from_raw(number)?;
        // Opened before the check, so that a signal cannot reach a later process with this number.
        let process = rustix::process::pidfd_open(pid, PidfdFlags::empty()).ok()?;
        let namespace = identity(&format!("/proc/{number}/ns/net")).ok()?;
        namespaces.contains(&namespace).then_some((pid, process))
    }))
}

fn identity(namespace: &str) -> io::Result<(u64, u64)> {
    std::fs::metadata(namespace).map(|file| (file.dev(), file.ino()))
}

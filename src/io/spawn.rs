//! What a child process inherits beyond what `std::process::Command` can say.

use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::io::FdFlags;
use rustix::process::Signal;

/// Lets `command` inherit a copy of `descriptor`, and gives its number in the child.
pub fn inherit(command: &mut Command, descriptor: impl AsFd) -> io::Result<RawFd> {
    let copy = descriptor.as_fd().try_clone_to_owned()?;
    let number = copy.as_raw_fd();
    let keep_open = move || Ok(rustix::io::fcntl_setfd(&copy, FdFlags::empty())?);
    // SAFETY: the closure only makes a system call; it neither allocates nor takes a lock.
    unsafe { command.pre_exec(keep_open) };
    Ok(number)
}

/// Has the kernel send `command` a SIGTERM when the thread that started it ends.
pub fn end_with_parent(command: &mut Command) -> &mut Command {
    let ask = || {
        Ok(rustix::process::set_parent_process_death_signal(Some(
            Signal::TERM,
        ))?)
    };
    // SAFETY: the closure only makes a system call; it neither allocates nor takes a lock.
    unsafe { command.pre_exec(ask) }
}

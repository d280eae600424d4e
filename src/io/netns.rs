//! Network and user namespaces, held by descriptor.
//!
//! Nothing here has a name or a file under `/run`, so there is nothing to clean up: the kernel frees
//! a namespace, and the interfaces in it, with its last descriptor, socket and thread.

use std::ffi::CStr;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;

use rustix::fs::{Mode, OFlags};
use rustix::mount::{MountFlags, MountPropagationFlags};
use rustix::process::{Pid, WaitOptions};
use rustix::thread::{CapabilitySet, LinkNameSpaceType, UnshareFlags};

use super::Explain;

/// A network namespace. Clones refer to the same one.
#[derive(Clone, Debug)]
pub struct Namespace(Arc<OwnedFd>);

impl Namespace {
    /// Makes an empty namespace, whose loopback interface is down.
    pub fn new() -> io::Result<Self> {
        on_own_thread(|| {
            unshare(UnshareFlags::NEWNET)
                .explain("cannot make a network namespace (that takes root or a user namespace)")?;
            let file = File::open("/proc/thread-self/ns/net")
                .explain("cannot open /proc/thread-self/ns/net")?;
            Ok(Self(Arc::new(file.into())))
        })
    }

    /// Moves the calling thread into the namespace for good. Threads that it starts begin there too.
    pub fn enter(&self) -> io::Result<()> {
        self.join().explain("cannot enter a network namespace")
    }

    /// Runs `work` inside the namespace and waits for it. Sockets that it opens stay in the namespace
    /// whichever thread uses them later.
    pub fn run<T, E>(&self, work: impl FnOnce() -> Result<T, E> + Send) -> Result<T, E>
    where
        T: Send,
        E: Send + From<io::Error>,
    {
        on_own_thread(|| {
            self.enter()?;
            work()
        })
    }

    /// Makes `command` start inside the namespace, with a `/sys` that lists the namespace's interfaces.
    pub fn contain<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let namespace = self.clone();
        let enter = move || {
            namespace.join()?;
            // A container that masks part of /sys refuses a second mount; the network works without.
            let _ = mount_own_sysfs();
            Ok(())
        };
        // SAFETY: the closure only makes system calls; it neither allocates nor takes a lock.
        unsafe { command.pre_exec(enter) }
    }

    fn join(&self) -> rustix::io::Result<()> {
        rustix::thread::move_into_link_name_space(self.as_fd(), Some(LinkNameSpaceType::Network))
    }
}

impl AsFd for Namespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Sets `/proc/sys/net/{name}` in the calling thread's namespace. A setting that this kernel lacks
/// (it has no IPv6, say) is left alone.
pub fn set_sysctl(name: &str, value: &str) -> io::Result<()> {
    match std::fs::write(format!("/proc/sys/net/{name}"), value) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result.explain(format_args!("cannot set /proc/sys/net/{name}")),
    }
}

/// A number for the calling thread's network namespace, which no other on this machine has now.
pub fn current() -> io::Result<u64> {
    Ok(rustix::fs::stat("/proc/thread-self/ns/net")?.st_ino)
}

/// Whether the calling thread may make and configure network namespaces.
pub fn is_privileged() -> bool {
    let needed = CapabilitySet::SYS_ADMIN | CapabilitySet::NET_ADMIN | CapabilitySet::NET_RAW;
    rustix::thread::capabilities(None).is_ok_and(|held| held.effective.contains(needed))
}

/// Why this process cannot be root in a user namespace. The process is as it was before it asked.
#[derive(Debug, thiserror::Error)]
pub enum UserNamespaceError {
    /// The kernel, or a container's system-call filter, refuses to make one.
    #[error("user namespaces are forbidden here (run as root, or see `aggswitch doctor`)")]
    Forbidden,
    /// One can be made, but root in it may do nothing, as under Ubuntu 24.04's AppArmor policy.
    #[error("user namespaces have no privileges here (run as root, or see `aggswitch doctor`)")]
    Powerless,
    /// Something else failed; most likely the process already has several threads.
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Finds out, in a short-lived child process, whether a user namespace would let this user build a network.
pub fn probe_user_namespace() -> Result<(), UserNamespaceError> {
    const FORBIDDEN: i32 = 1;
    const POWERLESS: i32 = 2;
    let maps = RootMaps::new();
    // SAFETY: the child only makes system calls, and leaves by `_exit`.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let status = if unshare(UnshareFlags::NEWUSER).is_err() {
            FORBIDDEN
        } else if maps.write().is_err() || unshare(UnshareFlags::NEWNET).is_err() {
            POWERLESS
        } else {
            0
        };
        // SAFETY: `_exit` runs none of the parent's destructors or exit handlers.
        unsafe { libc::_exit(status) }
    }
    let child = Pid::from_raw(child.max(0)).ok_or_else(io::Error::last_os_error)?;
    let ended =
        rustix::io::retry_on_intr(|| rustix::process::waitpid(Some(child), WaitOptions::empty()))
            .map_err(io::Error::from)?;
    match ended.and_then(|(_, status)| status.exit_status()) {
        Some(0) => Ok(()),
        Some(POWERLESS) => Err(UserNamespaceError::Powerless),
        _ => Err(UserNamespaceError::Forbidden),
    }
}

/// Gives this process the right to make network namespaces, by making it root in a new user namespace.
/// It does nothing if the process has that right already.
///
/// Call it before starting any thread. The process keeps the host's network, with no new rights over it.
pub fn become_root_in_user_namespace() -> Result<(), UserNamespaceError> {
    if is_privileged() {
        return Ok(());
    }
    probe_user_namespace()?;
    let maps = RootMaps::new();
    unshare(UnshareFlags::NEWUSER)
        .explain("cannot enter a user namespace (the process must have only one thread)")?;
    Ok(maps.write().explain("cannot map the user to root")?)
}

/// Makes `command` start as root in a new user namespace, for callers that already have threads.
#[cfg(feature = "internals")]
pub fn start_as_root(command: &mut Command) -> &mut Command {
    let maps = RootMaps::new();
    let enter = move || Ok(unshare(UnshareFlags::NEWUSER).and_then(|()| maps.write())?);
    // SAFETY: the closure only makes system calls; it neither allocates nor takes a lock.
    unsafe { command.pre_exec(enter) }
}

/// The lines that map this user and group to root, formatted ahead so that a forked child can write them.
struct RootMaps {
    user: String,
    group: String,
}

impl RootMaps {
    fn new() -> Self {
        Self {
            user: format!("0 {} 1", rustix::process::geteuid().as_raw()),
            group: format!("0 {} 1", rustix::process::getegid().as_raw()),
        }
    }

    fn write(&self) -> rustix::io::Result<()> {
        let write = |path: &CStr, text: &str| {
            let file = rustix::fs::open(path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
            rustix::io::write(file, text.as_bytes()).map(drop)
        };
        write(c"/proc/self/setgroups", "deny")?;
        write(c"/proc/self/uid_map", &self.user)?;
        write(c"/proc/self/gid_map", &self.group)
    }
}

fn mount_own_sysfs() -> rustix::io::Result<()> {
    unshare(UnshareFlags::NEWNS)?;
    // Without this the new mount would propagate to the host.
    let downstream = MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC;
    rustix::mount::mount_change(c"/", downstream)?;
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    rustix::mount::mount(c"sysfs", c"/sys", c"sysfs", flags, None)
}

fn unshare(flags: UnshareFlags) -> rustix::io::Result<()> {
    debug_assert!(!flags.contains(UnshareFlags::FILES));
    // SAFETY: only `FILES` is unsound, since it splits the descriptor table between threads.
    unsafe { rustix::thread::unshare_unsafe(flags) }
}

/// In a user namespace a thread cannot return to the host's network, so a thread that moves is used once.
fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

//! Keeps sockets out of forked children.
//!
//! A control stream closes when its process dies, unless a child that never calls exec (a
//! DataLoader's, say) still has a copy. So each child loses its copies as it starts.

use std::io;
use std::ops::{Deref, DerefMut};
use std::os::fd::AsRawFd;
use std::pin::Pin;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// A bit for each descriptor below the kernel's usual limit (`fs.nr_open`).
static MARKED: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
static WORDS_IN_USE: AtomicUsize = AtomicUsize::new(0);
static GENERATION: AtomicU64 = AtomicU64::new(0);

/// A number that differs between a process and any child that it forks from now on.
pub fn generation() -> u64 {
    static HOOK: Once = Once::new();
    // SAFETY: the handler makes only atomic accesses and async-signal-safe calls.
    HOOK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
    GENERATION.load(Relaxed)
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Relaxed);
    for (index, word) in MARKED[..WORDS_IN_USE.load(SeqCst)].iter().enumerate() {
        let marks = word.swap(0, SeqCst);
        for bit in (0..64).filter(|bit| marks >> bit & 1 != 0) {
            // SAFETY: the descriptor stays open, as something harmless, for whoever owns it.
            unsafe {
                let null = libc::open(c"/dev/null".as_ptr(), libc::O_RDWR);
                libc::dup3(null, (64 * index + bit) as i32, libc::O_CLOEXEC);
                libc::close(null);
            }
        }
    }
}

/// A global that a forked child starts afresh, leaving its parent's alone: the threads behind that
/// are gone, and one of them may have held the lock.
pub struct PerProcess<T: 'static>(AtomicPtr<(u64, Mutex<T>)>);

impl<T: Default + Send> PerProcess<T> {
    /// One whose value is the default.
    #[allow(clippy::new_without_default, reason = "it is only for statics")]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    /// This process's value.
    pub fn lock(&self) -> MutexGuard<'static, T> {
        loop {
            let current = self.0.load(SeqCst);
            // SAFETY: it is null or a leaked box, which is never freed.
            if let Some((made_in, value)) = unsafe { current.as_ref::<'static>() }
                && *made_in == generation()
            {
                return value.lock().unwrap_or_else(PoisonError::into_inner);
            }
            let fresh = Box::leak(Box::new((generation(), Mutex::default())));
            let _ = self.0.compare_exchange(current, fresh, SeqCst, SeqCst);
        }
    }
}

/// A socket that forked children do not keep open.
#[derive(Debug)]
pub struct Unshared<T: AsRawFd>(T);

impl<T: AsRawFd> Unshared<T> {
    /// Marks `socket` until it is dropped.
    pub fn new(socket: T) -> Self {
        generation();
        let fd = socket.as_raw_fd() as usize;
        if let Some(word) = MARKED.get(fd / 64) {
            WORDS_IN_USE.fetch_max(fd / 64 + 1, SeqCst);
            word.fetch_or(1 << (fd % 64), SeqCst);
        }
        Self(socket)
    }
}

impl<T: AsRawFd> Drop for Unshared<T> {
    fn drop(&mut self) {
        let fd = self.0.as_raw_fd() as usize;
        if let Some(word) = MARKED.get(fd / 64) {
            word.fetch_and(!(1 << (fd % 64)), SeqCst);
        }
    }
}

impl<T: AsRawFd> Deref for Unshared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: AsRawFd> DerefMut for Unshared<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

impl<T: AsRawFd + AsyncRead + Unpin> AsyncRead for Unshared<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buffer)
    }
}

impl<T: AsRawFd + AsyncWrite + Unpin> AsyncWrite for Unshared<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::process::{Command, Stdio};
    use std::time::{Duration, Instant};

    use crate::{Config, Error, Group, Server};

    const SWITCH: &str = "AGGSWITCH_TEST_FORKING_RANK";

    /// It is here because only this module may fork. The test runs itself again as rank 1.
    #[test]
    fn a_killed_worker_is_named_though_its_forked_child_lives() {
        if let Ok(switch) = std::env::var(SWITCH) {
            let mut group = Group::join(&Config::new(switch, "job", 1, 2)).unwrap();
            // SAFETY: the child makes only async-signal-safe calls, on a byte of its own stack.
            unsafe {
                if libc::fork() == 0 {
                    libc::read(0, [0_u8].as_mut_ptr().cast(), 1);
                    libc::write(1, c"outlived".as_ptr().cast(), 8);
                    libc::_exit(0);
                }
            }
            group.barrier().unwrap();
            let _ = std::io::stdin().read(&mut [0]);
            return;
        }

        let server = Server::on_loopback().unwrap();
        let mut worker = Command::new(std::env::current_exe().unwrap())
            .args([std::thread::current().name().unwrap(), "--exact"])
            .env(SWITCH, server.address().to_string())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let childs_input = worker.stdin.take();
        let mut group = Group::join(&Config::new(server.address(), "job", 0, 2)).unwrap();
        group.barrier().unwrap();
        worker.kill().unwrap();
        let (killed, error) = (Instant::now(), group.barrier().unwrap_err());
        assert!(matches!(error, Error::Peer { rank: 1, .. }), "{error}");
        assert!(killed.elapsed() < Duration::from_secs(5));

        drop(childs_input);
        let output = worker.wait_with_output().unwrap();
        assert!(output.stdout.ends_with(b"outlived"));
    }
}

//! Memory that the ranks of a host share, and the bell by which they wake each other.
//!
//! The memory is a memfd, which has no name and goes with its last mapping, however its users end.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU64;

use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::event::{EventfdFlags, Timespec, epoll, eventfd};
use rustix::fs::{self, MemfdFlags, Mode};
use rustix::process::{Resource, getrlimit};

/// What the first rank of a host makes, and hands to the others.
#[derive(Debug)]
pub struct Handles {
    pub(super) memory: OwnedFd,
    pub(super) bell: OwnedFd,
}

impl Handles {
    /// Memory that has no size yet, and a bell.
    pub fn new() -> io::Result<Self> {
        // A memfd counts as a file, and growing past this limit is a fatal signal.
        if getrlimit(Resource::Fsize)
            .current
            .is_some_and(|most| most < 1 << 32)
        {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let memory = fs::memfd_create("aggswitch", MemfdFlags::CLOEXEC)?;
        fs::fchmod(&memory, Mode::RUSR | Mode::WUSR)?;
        Ok(Self {
            memory,
            bell: bell()?,
        })
    }

    /// Maps `words` flags and `bytes` behind them. Every rank must ask for the same.
    pub fn map(&self, words: usize, bytes: usize) -> io::Result<Shared> {
        let len = 8 * words + bytes;
        fs::ftruncate(&self.memory, len as u64)?;
        Shared::new(
            MmapOptions::new().len(len).map_raw(&self.memory)?,
            words,
            self.bell.try_clone()?,
        )
    }

    /// The same for a rank that shares with no other.
    pub fn private(words: usize, bytes: usize) -> io::Result<Shared> {
        Shared::new(
            MmapOptions::new().len(8 * words + bytes).map_anon()?.into(),
            words,
            bell()?,
        )
    }
}

fn bell() -> io::Result<OwnedFd> {
    Ok(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)
}

/// One rank's mapping.
#[derive(Debug)]
pub struct Shared {
    /// Until it is dropped.
    map: Option<MmapRaw>,
    words: usize,
    bell: OwnedFd,
    ear: OwnedFd,
    generation: u64,
}

impl Shared {
    fn new(map: MmapRaw, words: usize, bell: OwnedFd) -> io::Result<Self> {
        // A forked child must not keep it alive. It never touches or unmaps its parent's.
        map.advise(Advice::DontFork)?;
        // Each ring is an edge in every rank's set, so nobody has to read the bell.
        let ear = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let edge = epoll::EventFlags::IN | epoll::EventFlags::ET;
        epoll::add(&ear, &bell, epoll::EventData::new_u64(0), edge)?;
        Ok(Self {
            map: Some(map),
            words,
            bell,
            ear,
            generation: super::fork::generation(),
        })
    }

    #[inline]
    fn map(&self) -> &MmapRaw {
        self.map.as_ref().expect("until it is dropped")
    }

    /// The flags.
    #[inline]
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned to a page, holds that many, and is used there only as atomics.
        unsafe { std::slice::from_raw_parts(self.map().as_ptr().cast(), self.words) }
    }

    /// The bytes behind them. Other ranks write to them too, so the caller must touch only the parts
    /// that the flags have made its own. They are never taken for lengths or pointers.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        let (map, start) = (self.map(), 8 * self.words);
        // SAFETY: they lie within the mapping and apart from the flags, and any value is valid.
        unsafe { std::slice::from_raw_parts(map.as_ptr().add(start), map.len() - start) }
    }

    /// The same, to write to.
    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let (map, start) = (self.map(), 8 * self.words);
        // SAFETY: as above, and this process has no other reference to them while `self` is borrowed.
        unsafe { std::slice::from_raw_parts_mut(map.as_mut_ptr().add(start), map.len() - start) }
    }

    /// Wakes every rank that waits on its [`ear`](Self::ear).
    pub fn ring(&self) {
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }

    /// Forgets the rings so far.
    pub fn listen(&self) {
        let mut events = [std::mem::MaybeUninit::uninit()];
        let _ = epoll::wait(&self.ear, &mut events, Some(&Timespec::default()));
    }

    /// What is readable once the bell has rung since the last [`listen`](Self::listen).
    pub fn ear(&self) -> BorrowedFd<'_> {
        self.ear.as_fd()
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if self.generation != super::fork::generation() {
            // A child has no such mapping, and may have put something else at its addresses.
            std::mem::forget(self.map.take());
        }
    }
}

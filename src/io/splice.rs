//! Sends a result without copying it: every receiver's datagrams share the switch's own pages.
//!
//! The kernel reads those pages until the datagrams are consumed, which may be after the slot has
//! been used again. By then every rank has had its answer, so that can only spoil a duplicate,
//! whose CRC then fails. But the pages must never come to hold anything of another job, so only
//! [`Lendable`] memory is sent in this way.

use std::io;
use std::ops::{Deref, DerefMut, Range};
use std::os::fd::{AsRawFd, OwnedFd};

use memmap2::MmapMut;
use rustix::pipe::{self, PipeFlags, SpliceFlags};
use socket2::Socket;

/// `MAX_SKB_FRAGS`: the most pages in one super-datagram.
const MAX_PAGES: usize = 17;
/// Below this many bytes a copy is cheaper than a second system call.
const WORTHWHILE: usize = 16 << 10;

/// Pages of their own, which no allocator reuses. Dropping them takes them back: datagrams still on
/// their way keep the old pages, which nothing can write to any more.
#[derive(Debug)]
pub struct Lendable(MmapMut);

impl Lendable {
    /// `len` zeros.
    pub fn new(len: usize) -> io::Result<Self> {
        MmapMut::map_anon(len).map(Self)
    }
}

impl Deref for Lendable {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Lendable {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

/// Memory that a connected socket may send by reference.
#[derive(Clone, Debug)]
pub(crate) struct Loan {
    addresses: Range<usize>,
    segment_size: usize,
}

impl Loan {
    /// Lets `socket` send from `memory`, which is [`Lendable`], in datagrams of `segment_size`.
    pub fn new(socket: &Socket, memory: &[u8], segment_size: usize) -> io::Result<Self> {
        // A splice carries no control message, so the size is the socket's.
        set_segment_size(socket, segment_size)?;
        let addresses = memory.as_ptr_range();
        Ok(Self {
            addresses: addresses.start.addr()..addresses.end.addr(),
            segment_size,
        })
    }

    /// Ends the loan. While it lasts, a path that takes no super-datagrams takes nothing at all.
    pub fn end(self, socket: &Socket) -> io::Result<()> {
        set_segment_size(socket, 0)
    }

    /// Whether `vectors`, cut at `segment_size`, can and should be spliced.
    #[inline]
    pub fn covers(&self, vectors: &[libc::iovec], segment_size: usize) -> bool {
        let (page, mut pages, mut bytes) = (rustix::param::page_size(), 0, 0);
        for vector in vectors {
            let (start, end) = (
                vector.iov_base.addr(),
                vector.iov_base.addr() + vector.iov_len,
            );
            if start < self.addresses.start || end > self.addresses.end {
                return false;
            }
            pages += end.div_ceil(page) - start / page;
            bytes += vector.iov_len;
        }
        segment_size == self.segment_size && pages <= MAX_PAGES && bytes >= WORTHWHILE
    }
}

fn set_segment_size(socket: &Socket, size: usize) -> io::Result<()> {
    super::socket::set_option(socket, libc::SOL_UDP, libc::UDP_SEGMENT, &(size as i32))
}

/// The pipe through which pages reach a socket. It is empty between calls.
pub(crate) struct Pipe(OwnedFd, OwnedFd);

impl Pipe {
    pub fn new() -> io::Result<Self> {
        let (reader, writer) = pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        pipe::fcntl_setpipe_size(&writer, MAX_PAGES * rustix::param::page_size())?;
        Ok(Self(reader, writer))
    }

    /// Sends the `len` bytes of `vectors`, which a loan of `socket` covers. After an error the pipe
    /// may hold some of them, and must not be used again.
    pub fn send(&self, socket: &Socket, vectors: &[libc::iovec], len: usize) -> io::Result<()> {
        // SAFETY: the vectors point to memory that is alive, and the kernel only reads it.
        let filled = unsafe {
            libc::vmsplice(
                self.1.as_raw_fd(),
                vectors.as_ptr(),
                vectors.len(),
                libc::SPLICE_F_NONBLOCK,
            )
        };
        if filled != len as isize {
            return Err(io::Error::other("the pipe did not take the whole batch"));
        }
        match pipe::splice(&self.0, None, socket, None, len, SpliceFlags::NONBLOCK)? {
            sent if sent == len => Ok(()),
            _ => Err(io::Error::other("the socket did not take the whole batch")),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;

    use super::*;

    #[test]
    fn memory_that_was_taken_back_does_not_show_its_next_use() {
        let receiver = UdpSocket::bind("127.0.0.1:0").unwrap();
        let sender = Socket::from(UdpSocket::bind("127.0.0.1:0").unwrap());
        sender
            .connect(&receiver.local_addr().unwrap().into())
            .unwrap();
        let mut memory = Lendable::new(1 << 18).unwrap();
        memory.fill(1);
        // Where this is allowed, the pages cannot be given up by `madvise`.
        let _ = memory.0.lock();
        let loan = Loan::new(&sender, &memory, 8000).unwrap();
        let vector = |at: usize| libc::iovec {
            iov_base: memory[at..].as_ptr().cast_mut().cast(),
            iov_len: 24_000,
        };
        let vectors = [vector(100_000)];
        assert!(loan.covers(&vectors, 8000) && !loan.covers(&vectors, 6000));
        assert!(!loan.covers(&[vector(250_000)], 8000));
        Pipe::new()
            .unwrap()
            .send(&sender, &vectors, 24_000)
            .unwrap();

        drop(memory);
        std::hint::black_box(Lendable::new(1 << 18).unwrap()).fill(2);
        let mut datagram = [0; 9000];
        let len = receiver.recv(&mut datagram).unwrap();
        assert_eq!(datagram[..len], [1; 8000]);
    }
}

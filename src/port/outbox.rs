//! Sends super-frames straight from where their parts lie, and plain packets many to a call.

use std::io::{self, IoSlice};
use std::mem::zeroed;
use std::net::SocketAddrV4;
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};

use arrayvec::ArrayVec;
use socket2::Socket;
use zerocopy::IntoBytes;

use super::splice::{Loan, Pipe};
use super::vnet::VnetHeader;
use crate::wire::{Batch, Transmit};

/// The most plain packets in one call.
const DEPTH: usize = 64;

/// What the kernel would not send. To the protocol it is loss.
#[derive(Debug, Default)]
pub struct Refusals {
    /// How many packets.
    pub packets: u64,
    /// Why, the last time.
    pub latest: Option<io::Error>,
}

impl Refusals {
    fn note(&mut self, packets: usize) {
        self.packets += packets as u64;
        self.latest = Some(io::Error::last_os_error());
    }
}

/// Plain packets that wait for one socket. Its owner flushes it before closing any socket.
#[derive(Default)]
pub(super) struct Outbox {
    socket: RawFd,
    bytes: Vec<u8>,
    queued: ArrayVec<(Range<usize>, Option<libc::sockaddr_in>), DEPTH>,
    /// Set where loans are honoured.
    pub pipe: Option<Pipe>,
    pub refusals: Refusals,
}

impl Outbox {
    /// Sends or queues `transmit`: frames on a packet socket, and datagrams on a UDP socket, which
    /// may be `connected` to their destination.
    #[inline]
    pub fn send(&mut self, socket: &Socket, connected: bool, transmit: Transmit<'_, '_>) {
        let plain = VnetHeader::default();
        let name = |to| (!connected).then(|| socket_address(to));
        match transmit {
            Transmit::Packet(packet) => {
                let vnet = if packet.peer.is_none() {
                    plain.as_bytes()
                } else {
                    &[]
                };
                self.queue(socket, packet.peer.and_then(name), [vnet, packet.bytes]);
            }
            Transmit::Datagrams(to, batch) if batch.segments() == 1 => {
                self.queue(socket, name(to), batch.parts());
            }
            Transmit::Datagrams(to, batch) => self.send_whole(socket, name(to), &[], batch),
            Transmit::Frames(envelope, batch) if batch.segments() == 1 => {
                let headers = envelope.segment(0, batch.len()).to_bytes();
                self.queue(
                    socket,
                    None,
                    [plain.as_bytes(), &headers]
                        .into_iter()
                        .chain(batch.parts()),
                );
            }
            Transmit::Frames(envelope, batch) => {
                let mut whole = envelope.segment(0, batch.len());
                whole.udp.checksum.set(whole.pseudo_header_sum());
                let headers = whole.to_bytes();
                let vnet = VnetHeader::segmented(headers.len(), batch.segment_size());
                self.send_whole(socket, None, &[vnet.as_bytes(), &headers], batch);
            }
        }
    }

    /// Sends datagrams on a connected socket, by reference if its `loan` covers them.
    #[inline]
    pub fn send_lent(&mut self, socket: &Socket, loan: &Loan, to: SocketAddrV4, batch: &Batch<'_>) {
        if batch.segments() > 1 && self.pipe.is_some() {
            let mut vectors = Vectors::new();
            gather(batch.parts(), &mut vectors);
            if loan.covers(&vectors, batch.segment_size()) {
                self.flush();
                if self
                    .pipe
                    .as_ref()
                    .is_some_and(|pipe| pipe.send(socket, &vectors, batch.len()).is_ok())
                {
                    return;
                }
                self.pipe = Pipe::new().ok();
            }
        }
        self.send(socket, true, Transmit::Datagrams(to, batch));
    }

    #[inline]
    fn queue<'a>(
        &mut self,
        socket: &Socket,
        name: Option<libc::sockaddr_in>,
        parts: impl IntoIterator<Item = &'a [u8]>,
    ) {
        if self.queued.is_full() || self.socket != socket.as_raw_fd() {
            self.flush();
            self.socket = socket.as_raw_fd();
        }
        let start = self.bytes.len();
        parts
            .into_iter()
            .for_each(|part| self.bytes.extend_from_slice(part));
        self.queued.push((start..self.bytes.len(), name));
    }

    /// Sends a super-frame behind `headers` or, if there are none, a super-datagram.
    fn send_whole(
        &mut self,
        socket: &Socket,
        name: Option<libc::sockaddr_in>,
        headers: &[&[u8]],
        batch: &Batch<'_>,
    ) {
        #[repr(C)]
        struct SegmentSize(libc::cmsghdr, u16);

        self.flush();
        let mut vectors = Vectors::new();
        gather(headers.iter().copied().chain(batch.parts()), &mut vectors);
        let mut header = message_header(&name, vectors.as_ptr(), vectors.len());
        // SAFETY: zero is valid for a C structure of integers, and `CMSG_LEN` only adds.
        let (mut control, len) = unsafe { (zeroed::<SegmentSize>(), libc::CMSG_LEN(2)) };
        if headers.is_empty() {
            control.0.cmsg_len = len as _;
            (control.0.cmsg_level, control.0.cmsg_type) = (libc::SOL_UDP, libc::UDP_SEGMENT);
            control.1 = batch.segment_size() as u16;
            header.msg_control = (&raw mut control).cast();
            header.msg_controllen = size_of_val(&control) as _;
        }
        // SAFETY: the header points to the name, the control message and the parts, all of which
        // outlive the call. The kernel only reads them.
        if unsafe { libc::sendmsg(socket.as_raw_fd(), &header, 0) } < 0 {
            self.refusals.note(batch.segments());
        }
    }

    /// Sends what is queued.
    #[inline]
    pub fn flush(&mut self) {
        if !self.queued.is_empty() {
            self.send_queued();
            self.queued.clear();
            self.bytes.clear();
        }
    }

    fn send_queued(&mut self) {
        // Filled in place: collecting would copy each whole array.
        let (mut vectors, mut headers) = (ArrayVec::<_, DEPTH>::new(), ArrayVec::<_, DEPTH>::new());
        vectors.extend(
            self.queued
                .iter()
                .map(|(range, _)| IoSlice::new(&self.bytes[range.clone()])),
        );
        headers.extend(
            self.queued
                .iter()
                .zip(&vectors)
                .map(|((_, name), vector)| libc::mmsghdr {
                    // On Unix an `IoSlice` is an `iovec`.
                    msg_hdr: message_header(name, (&raw const *vector).cast(), 1),
                    msg_len: 0,
                }),
        );
        let mut rest = &mut headers[..];
        while !rest.is_empty() {
            // SAFETY: each header points to a name and a vector that outlive the call.
            let sent =
                unsafe { libc::sendmmsg(self.socket, rest.as_mut_ptr(), rest.len() as _, 0) };
            if sent < 0 {
                self.refusals.note(1);
            }
            rest = &mut rest[sent.max(1) as usize..];
        }
    }
}

type Vectors = ArrayVec<libc::iovec, { Batch::MAX_PARTS + 2 }>;

#[inline]
fn gather<'a>(parts: impl Iterator<Item = &'a [u8]>, vectors: &mut Vectors) {
    for part in parts {
        match vectors.last_mut() {
            // The answers of neighbouring slots lie end to end, and the kernel takes them as one.
            Some(last) if last.iov_base.addr() + last.iov_len == part.as_ptr().addr() => {
                last.iov_len += part.len();
            }
            _ => vectors.push(libc::iovec {
                iov_base: part.as_ptr().cast_mut().cast(),
                iov_len: part.len(),
            }),
        }
    }
}

#[inline]
fn message_header(
    name: &Option<libc::sockaddr_in>,
    vectors: *const libc::iovec,
    count: usize,
) -> libc::msghdr {
    // SAFETY: zero is valid for a C structure of integers and pointers.
    let mut header = unsafe { zeroed::<libc::msghdr>() };
    (header.msg_iov, header.msg_iovlen) = (vectors.cast_mut(), count as _);
    if let Some(name) = name {
        header.msg_name = (&raw const *name).cast_mut().cast();
        header.msg_namelen = size_of_val(name) as _;
    }
    header
}

#[inline]
fn socket_address(address: SocketAddrV4) -> libc::sockaddr_in {
    libc::sockaddr_in {
        sin_family: libc::AF_INET as _,
        sin_port: address.port().to_be(),
        sin_addr: libc::in_addr {
            s_addr: address.ip().to_bits().to_be(),
        },
        sin_zero: [0; 8],
    }
}

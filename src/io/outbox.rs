//! Sends super-frames straight from where their parts lie, and plain packets many to a call.

use std::io::{self, IoSlice};
use std::mem::{MaybeUninit, zeroed};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};

use arrayvec::ArrayVec;
use socket2::Socket;
use zerocopy::IntoBytes;

use super::Errors;
use super::splice::{Loan, Pipe};
use super::vnet::VnetHeader;
use crate::protocol::wire::{Batch, Peer, Transmit};

/// The most plain packets in one call.
const DEPTH: usize = 64;

/// What the kernel would not send. To the protocol it is loss.
#[derive(Default)]
pub(crate) struct Refusals {
    pub errors: Errors,
    /// The latest socket whose error may have been for its segmentation offload.
    pub lacks_offload: Option<RawFd>,
}

impl Refusals {
    #[cold]
    fn note(&mut self, socket: RawFd, packets: usize) {
        let error = io::Error::last_os_error();
        // EIO is an IPsec route, or before Linux 6.11 a device that does no checksums. Older kernels
        // give EINVAL even for a short datagram, if the segment size is over the MTU: `udp_send_skb`.
        if let Some(libc::EIO | libc::EINVAL) = error.raw_os_error() {
            self.lacks_offload = Some(socket);
        }
        self.errors.note(packets, error);
    }
}

/// A control message, with the padding that the kernel expects behind it.
#[derive(Clone, Copy)]
#[repr(C)]
struct Control<T>(libc::cmsghdr, T);

impl<T> Control<T> {
    fn new(level: i32, kind: i32, value: T) -> Self {
        // SAFETY: zero is valid for a C structure of integers, and `CMSG_LEN` only adds.
        let (mut header, len) = unsafe {
            (
                zeroed::<libc::cmsghdr>(),
                libc::CMSG_LEN(size_of::<T>() as u32),
            )
        };
        (header.cmsg_len, header.cmsg_level, header.cmsg_type) = (len as _, level, kind);
        Self(header, value)
    }
}

/// Where a socket that is not connected sends a datagram, and from which of its addresses.
#[derive(Clone, Copy)]
struct Name(libc::sockaddr_in, Control<libc::in_pktinfo>);

impl Name {
    fn new(peer: Peer, own: Ipv4Addr) -> Self {
        let in_addr = |ip: Ipv4Addr| libc::in_addr {
            s_addr: ip.to_bits().to_be(),
        };
        let address = libc::sockaddr_in {
            sin_family: libc::AF_INET as _,
            sin_port: peer.address.port().to_be(),
            sin_addr: in_addr(*peer.address.ip()),
            sin_zero: [0; 8],
        };
        let source = libc::in_pktinfo {
            ipi_ifindex: 0,
            ipi_spec_dst: in_addr(own),
            ipi_addr: in_addr(Ipv4Addr::UNSPECIFIED),
        };
        Self(
            address,
            Control::new(libc::IPPROTO_IP, libc::IP_PKTINFO, source),
        )
    }
}

/// Plain packets that wait for one socket. Its owner flushes it before closing any socket.
#[derive(Default)]
pub(crate) struct Outbox {
    socket: RawFd,
    bytes: Vec<u8>,
    queued: ArrayVec<(Range<usize>, Option<Name>), DEPTH>,
    /// Set where loans are honoured.
    pub pipe: Option<Pipe>,
    pub refusals: Refusals,
}

impl Outbox {
    /// Sends or queues `transmit`: frames on a packet socket, and datagrams on a UDP socket, which
    /// is connected to their destination or else only `bound` to an address.
    #[inline]
    pub fn send(
        &mut self,
        socket: &Socket,
        bound: Option<SocketAddrV4>,
        transmit: Transmit<'_, '_>,
    ) {
        let plain = VnetHeader::default();
        let name = |to: Peer| bound.map(|own| Name::new(to, *to.knows(own).ip()));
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
    pub fn send_lent(&mut self, socket: &Socket, loan: &Loan, to: Peer, batch: &Batch<'_>) {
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
        self.send(socket, None, Transmit::Datagrams(to, batch));
    }

    #[inline]
    fn queue<'a>(
        &mut self,
        socket: &Socket,
        name: Option<Name>,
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
        name: Option<Name>,
        headers: &[&[u8]],
        batch: &Batch<'_>,
    ) {
        #[repr(C)]
        struct Controls(Control<u16>, MaybeUninit<Control<libc::in_pktinfo>>);

        self.flush();
        let mut vectors = Vectors::new();
        gather(headers.iter().copied().chain(batch.parts()), &mut vectors);
        let mut header = message_header(&name, vectors.as_ptr(), vectors.len());
        let mut controls = Controls(
            Control::new(
                libc::SOL_UDP,
                libc::UDP_SEGMENT,
                batch.segment_size() as u16,
            ),
            name.map_or(MaybeUninit::uninit(), |name| MaybeUninit::new(name.1)),
        );
        if headers.is_empty() {
            header.msg_control = (&raw mut controls).cast();
            // Behind this comes the source, if the header has counted one.
            header.msg_controllen += size_of_val(&controls.0);
        }
        // SAFETY: the header points to the name, the control message and the parts, all of which
        // outlive the call. The kernel only reads them.
        if unsafe { libc::sendmsg(socket.as_raw_fd(), &header, 0) } < 0 {
            self.refusals.note(socket.as_raw_fd(), batch.segments());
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
                self.refusals.note(self.socket, 1);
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
fn message_header(name: &Option<Name>, vectors: *const libc::iovec, count: usize) -> libc::msghdr {
    // SAFETY: zero is valid for a C structure of integers and pointers.
    let mut header = unsafe { zeroed::<libc::msghdr>() };
    (header.msg_iov, header.msg_iovlen) = (vectors.cast_mut(), count as _);
    if let Some(Name(address, source)) = name {
        header.msg_name = (&raw const *address).cast_mut().cast();
        header.msg_namelen = size_of_val(address) as _;
        header.msg_control = (&raw const *source).cast_mut().cast();
        header.msg_controllen = size_of_val(source) as _;
    }
    header
}

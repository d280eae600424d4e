//! Finds the user at the other end of a TCP connection within this host: sock_diag(7).

use std::io;
use std::net::SocketAddrV4;

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};
use zerocopy::network_endian::U16;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const ESTABLISHED: u8 = 1;
const NO_COOKIE: [u32; 2] = [u32::MAX; 2];

/// An `nlmsghdr`, the first two words of an `inet_diag_req_v2`, and an `inet_diag_sockid`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Request {
    len: u32,
    kind: u16,
    flags: u16,
    sequence_and_port: [u32; 2],
    family: u8,
    protocol: u8,
    extensions: [u8; 2],
    states: u32,
    ports: [U16; 2],
    addresses: [[u8; 16]; 2],
    interface: u32,
    cookie: [u32; 2],
}

/// An `nlmsghdr` and an `inet_diag_msg`.
#[derive(FromBytes)]
#[repr(C)]
struct Reply {
    _len: u32,
    kind: u16,
    _header: [u8; 10],
    _family: u8,
    state: u8,
    _between: [u8; 62],
    user: u32,
    _inode: u32,
}

/// The user whose socket at `peer` is connected to `own`, in this thread's network namespace.
pub fn user_at(peer: SocketAddrV4, own: SocketAddrV4) -> io::Result<u32> {
    let mut request = Request::new_zeroed();
    request.len = size_of::<Request>() as u32;
    (request.kind, request.flags) = (SOCK_DIAG_BY_FAMILY, libc::NLM_F_REQUEST as u16);
    (request.family, request.protocol) = (libc::AF_INET as u8, libc::IPPROTO_TCP as u8);
    request.cookie = NO_COOKIE;
    for (index, end) in [peer, own].into_iter().enumerate() {
        request.ports[index] = end.port().into();
        request.addresses[index][..4].copy_from_slice(&end.ip().octets());
    }
    let (family, protocol) = (AddressFamily::NETLINK, Some(netlink::SOCK_DIAG));
    let socket = net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, protocol)?;
    net::send(&socket, request.as_bytes(), SendFlags::empty())?;
    let mut bytes = [0; 1024];
    let (len, _) = net::recv(&socket, &mut bytes, RecvFlags::DONTWAIT)?;
    // A socket that has been closed shows as root's, and with none the kernel may find a listener.
    match Reply::read_from_prefix(&bytes[..len]) {
        Ok((reply, _)) if (reply.kind, reply.state) == (SOCK_DIAG_BY_FAMILY, ESTABLISHED) => {
            Ok(reply.user)
        }
        _ => Err(io::ErrorKind::NotFound.into()),
    }
}

#[cfg(test)]
mod tests {
    use std::net::{SocketAddr, TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_connection_has_a_user_until_it_is_closed() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (accepted, peer) = listener.accept().unwrap();
        let (SocketAddr::V4(peer), SocketAddr::V4(own)) = (peer, accepted.local_addr().unwrap())
        else {
            unreachable!()
        };
        let me = rustix::process::geteuid().as_raw();
        assert_eq!(user_at(peer, own).unwrap(), me);
        client.shutdown(std::net::Shutdown::Both).unwrap();
        assert!(user_at(peer, own).is_err());
    }
}

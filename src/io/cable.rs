//! Plugs a virtual machine into an interface without a tap, since `/dev/net/tun` may be root's alone.

use std::io::{self, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags};
use rustix::net::{RecvFlags, SendFlags};
use socket2::{Domain, Socket, Type};

use super::netlink::Interface;
use super::socket::grow_buffers;
use super::{Explain, packet};

const LONGEST_FRAME: usize = 1 << 17;

/// Carries IPv4 and ARP frames between `interface` and the stream that it returns, until that stream
/// is closed. On the stream each frame follows its length, as 32 big-endian bits, which is what
/// QEMU's `-netdev socket` speaks.
pub fn plug(interface: &Interface) -> io::Result<UnixStream> {
    // A socket for all protocols would see frames ahead of the ingress hook that makes a rack's loss.
    let open = |protocol| open(interface, protocol);
    let sockets = Arc::new([open(libc::ETH_P_IP)?, open(libc::ETH_P_ARP)?]);
    let (stream, machine) = UnixStream::pair()?;
    let (reader, sender) = (stream.try_clone()?, Arc::clone(&sockets));
    std::thread::spawn(move || send_from(reader, &sender[0]));
    std::thread::spawn(move || receive_into(stream, &sockets));
    Ok(machine)
}

fn send_from(stream: UnixStream, socket: &Socket) -> io::Result<()> {
    let mut stream = BufReader::with_capacity(LONGEST_FRAME, stream);
    let mut buffer = vec![0; LONGEST_FRAME];
    loop {
        let mut length = [0; 4];
        stream.read_exact(&mut length)?;
        let length = u32::from_be_bytes(length) as usize;
        let frame = buffer.get_mut(..length).ok_or(io::ErrorKind::InvalidData)?;
        stream.read_exact(frame)?;
        // Like any cable, this one loses what is sent while the link is down.
        let _ = rustix::net::send(socket, frame, SendFlags::empty());
    }
}

fn receive_into(mut stream: UnixStream, sockets: &[Socket; 2]) -> io::Result<()> {
    let mut buffer = vec![0; 4 + LONGEST_FRAME];
    loop {
        let mut ready = [
            PollFd::new(&stream, PollFlags::RDHUP),
            PollFd::new(&sockets[0], PollFlags::IN),
            PollFd::new(&sockets[1], PollFlags::IN),
        ];
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut ready, None))?;
        if !ready[0].revents().is_empty() {
            return Ok(());
        }
        for socket in sockets {
            while let Ok((length, _)) =
                rustix::net::recv(socket, &mut buffer[4..], RecvFlags::DONTWAIT)
            {
                buffer[..4].copy_from_slice(&(length as u32).to_be_bytes());
                stream.write_all(&buffer[..4 + length])?;
            }
        }
    }
}

fn open(interface: &Interface, protocol: i32) -> io::Result<Socket> {
    let socket =
        Socket::new(Domain::PACKET, Type::RAW, None).explain("cannot open a packet socket")?;
    grow_buffers(&socket)?;
    packet::bind(&socket, interface, protocol)?;
    Ok(socket)
}

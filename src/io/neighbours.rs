//! Finds the ranks of a job that can share memory, by trying.
//!
//! They meet at an abstract Unix socket, which leaves nothing behind and is not seen from another
//! network namespace. The first to bind it leads the host. It hands its memory to whoever is of its
//! own user and shows the job's key.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::time::Duration;

use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use subtle::ConstantTimeEq;
use tokio::io::AsyncReadExt;

use super::shared::Handles;
use crate::protocol::wire::Rank;
use crate::protocol::wire::native::{Key, MAX_WORKERS};

/// What a rank finds at the meeting place.
#[derive(Debug)]
pub enum Found {
    /// Nobody, so it leads, and must [`serve`] the others.
    Vacancy(UnixListener),
    /// A leader, whose [`Offer`] is on its way.
    Leader(Offer),
}

/// Goes to the meeting place of the job with this `key`. After an error the rank is on its own.
pub fn meet(key: Key) -> io::Result<Found> {
    // Anyone can list these names, so the key cannot be in it.
    let mut hasher = DefaultHasher::new();
    (key, rustix::process::geteuid().as_raw()).hash(&mut hasher);
    let name = format!("aggswitch-{:016x}", hasher.finish());
    let address = SocketAddrUnix::new_abstract_name(name.as_bytes())?;
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    if net::bind(&socket, &address).is_ok() {
        net::listen(&socket, MAX_WORKERS as i32)?;
        return Ok(Found::Vacancy(socket.into()));
    }
    // The leader may be between its bind and its listen.
    let mut tries = 0..1000;
    while let Err(error) = net::connect(&socket, &address) {
        tries.next().ok_or(error)?;
        std::thread::sleep(Duration::from_millis(1));
    }
    check_user(&socket)?;
    let mut stream = UnixStream::from(socket);
    stream.write_all(&key.0.to_le_bytes())?;
    Ok(Found::Leader(Offer(stream)))
}

fn check_user(socket: impl AsFd) -> io::Result<()> {
    match net::sockopt::socket_peercred(socket)?.uid == rustix::process::geteuid() {
        true => Ok(()),
        false => Err(io::ErrorKind::PermissionDenied.into()),
    }
}

/// Hands the leader's `rank` and `handles` to each rank that comes, until this is dropped.
pub async fn serve(
    listener: UnixListener,
    key: Key,
    rank: Rank,
    handles: Arc<Handles>,
) -> io::Result<()> {
    let listener = tokio::net::UnixListener::from_std(listener)?;
    let mut visits = tokio::task::JoinSet::new();
    loop {
        let (mut stream, handles) = (listener.accept().await?.0, Arc::clone(&handles));
        if check_user(&stream).is_err() {
            continue;
        }
        visits.spawn(async move {
            if stream.read_u64_le().await?.ct_eq(&key.0).into() {
                let descriptors = [handles.memory.as_fd(), handles.bell.as_fd()];
                let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
                let mut control = SendAncillaryBuffer::new(&mut space);
                control.push(SendAncillaryMessage::ScmRights(&descriptors));
                let rank = rank.to_le_bytes();
                net::sendmsg(
                    &stream,
                    &[IoSlice::new(&rank)],
                    &mut control,
                    SendFlags::NOSIGNAL,
                )?;
            }
            io::Result::Ok(())
        });
    }
}

/// A leader's answer, in time.
#[derive(Debug)]
pub struct Offer(UnixStream);

impl Offer {
    /// The leader's rank and memory, if they come within `wait`.
    pub fn take(&self, wait: Duration) -> io::Result<Option<(Rank, Handles)>> {
        super::wait([self.0.as_fd()].into_iter(), wait)?;
        let (mut rank, mut space) = (
            [0; 2],
            [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))],
        );
        let mut control = RecvAncillaryBuffer::new(&mut space);
        match net::recvmsg(
            &self.0,
            &mut [IoSliceMut::new(&mut rank)],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        ) {
            Err(rustix::io::Errno::AGAIN) => return Ok(None),
            outcome => outcome?,
        };
        let Some(RecvAncillaryMessage::ScmRights(mut descriptors)) = control.drain().next() else {
            return Err(io::ErrorKind::ConnectionRefused.into());
        };
        let (memory, bell) = descriptors
            .next()
            .zip(descriptors.next())
            .ok_or(io::ErrorKind::InvalidData)?;
        Ok(Some((Rank::from_le_bytes(rank), Handles { memory, bell })))
    }
}

#[cfg(test)]
mod tests {
    use rustix::process::Uid;

    use super::*;

    #[test]
    fn only_the_leaders_own_user_with_the_jobs_key_gets_its_memory() {
        let key = Key(getrandom::u64().unwrap());
        let Found::Vacancy(listener) = meet(key).unwrap() else {
            panic!("nobody was there");
        };
        let address = listener.local_addr().unwrap();
        let served = serve(listener, key, 7, Arc::new(Handles::new().unwrap()));
        std::thread::spawn(|| crate::io::control::runtime().unwrap().block_on(served));
        let visit = move |shown: u64| {
            let mut stream = UnixStream::connect_addr(&address).unwrap();
            let _ = stream.write_all(&shown.to_le_bytes());
            Offer(stream)
                .take(Duration::from_secs(60))
                .ok()
                .flatten()
                .map(|(rank, _)| rank)
        };
        assert_eq!((visit(key.0), visit(!key.0)), (Some(7), None));
        // Only root can be another user, which on Linux one thread can be by itself.
        let stranger = std::thread::spawn(move || {
            rustix::thread::set_thread_uid(Uid::from_raw(1002))
                .ok()
                .and_then(|()| visit(key.0))
        });
        assert_eq!(stranger.join().unwrap(), None);
    }
}

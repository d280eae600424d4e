//! A rack on one machine: hosts in network namespaces, or in virtual machines, on one Linux bridge.
//!
//! ```no_run
//! use aggswitch::lab::{self, Rack, RackOptions};
//!
//! lab::become_root_in_user_namespace()?;
//! let rack = Rack::new(2, RackOptions::default())?;
//! let host = &rack.hosts()[0];
//! let socket = host.namespace().run(|| std::net::UdpSocket::bind((host.ip(), 0)))?;
//! # Ok::<(), anyhow::Error>(())
//! ```

pub mod guest;
mod link;
pub mod processes;
mod rack;
pub mod sweeper;

use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

pub use crate::io::netns::{UserNamespaceError, become_root_in_user_namespace};
pub use rack::{Host, Rack, RackOptions};

/// Finds a program on the `PATH`, or among those that an ordinary user's `PATH` leaves out.
/// If there is none, the error names the Debian `package` that has it.
pub fn find_program(name: &str, package: &str) -> io::Result<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]);
    let found = folders
        .map(|folder| folder.join(name))
        .find(|file| file.is_file());
    found.ok_or_else(|| {
        let text = format!("{name} is not installed (on Debian and Ubuntu: apt install {package})");
        io::Error::new(ErrorKind::NotFound, text)
    })
}

/// Quotes `word` so that a shell takes it as it is.
pub(crate) fn shell_word(word: &OsStr) -> Vec<u8> {
    let pieces: Vec<_> = word.as_bytes().split(|&byte| byte == b'\'').collect();
    [b"'", &pieces.join(&br"'\''"[..])[..], b"'"].concat()
}

//! Tokens, job secrets, and who may do what.

use std::fmt;
use std::io;
use std::net::SocketAddr;
use std::path::Path;

use subtle::ConstantTimeEq;
use tonic::metadata::MetadataValue;
use tonic::{Request, Status};

use super::Control;
use crate::port::Explain;

const TOKEN_ENTRY: &str = "aggswitch-token-bin";

/// A switch's token or a job's secret. It is never printed, and is compared in constant time.
#[derive(Clone)]
pub struct Secret(Vec<u8>);

impl Secret {
    /// `text` without the white space around it. `None` if that leaves nothing.
    pub fn new(text: impl AsRef<[u8]>) -> Option<Self> {
        let bytes = text.as_ref().trim_ascii();
        (!bytes.is_empty()).then(|| Self(bytes.to_vec()))
    }

    /// What the environment variable `name` holds.
    pub fn from_env(name: &str) -> Option<Self> {
        Self::new(std::env::var_os(name)?.as_encoded_bytes())
    }

    /// A switch's token: what `file` holds or, with no file, `AGGSWITCH_TOKEN`.
    pub fn token(file: Option<&Path>) -> io::Result<Option<Self>> {
        let Some(file) = file else {
            return Ok(Self::from_env("AGGSWITCH_TOKEN"));
        };
        let reading = format!("reading the token in {}", file.display());
        let text = std::fs::read_to_string(file).explain(&reading)?;
        let token = Self::new(text.trim_start_matches('\u{feff}'));
        token
            .map(Some)
            .ok_or_else(|| io::Error::other(format!("{reading}: the file is empty")))
    }

    /// Its bytes.
    pub fn expose(&self) -> &[u8] {
        &self.0
    }

    /// Whether it is `other`.
    pub fn matches(&self, other: &[u8]) -> bool {
        self.0.ct_eq(other).into()
    }

    /// A request for `message` that shows `token`.
    pub fn request<T>(token: Option<&Self>, message: T) -> Request<T> {
        let mut request = Request::new(message);
        if let Some(token) = token {
            let mut value = MetadataValue::from_bytes(&token.0);
            value.set_sensitive(true);
            request.metadata_mut().insert_bin(TOKEN_ENTRY, value);
        }
        request
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("Secret(..)")
    }
}

/// What is known of who made a request.
pub(super) struct Caller {
    is_local: bool,
    token: Option<Vec<u8>>,
}

impl Caller {
    /// A caller at the `peer` end of a TCP connection.
    pub fn new(
        (peer, own): (Option<SocketAddr>, Option<SocketAddr>),
        token: Option<Vec<u8>>,
    ) -> Self {
        // A host that calls one of its own addresses does so from that address.
        let is_local = |peer: SocketAddr| {
            peer.ip().is_loopback() || own.is_some_and(|own| own.ip() == peer.ip())
        };
        Self {
            is_local: peer.is_some_and(is_local),
            token,
        }
    }

    pub fn of<T>(request: &Request<T>) -> Self {
        let shown = request.metadata().get_bin(TOKEN_ENTRY);
        let token = shown.map(|value| value.to_bytes().unwrap_or_default().into());
        Self::new((request.remote_addr(), request.local_addr()), token)
    }
}

impl Control {
    /// Refuses a request that does not show the switch's token, if it has one.
    pub fn check_token<T>(&self, request: &Request<T>) -> Result<(), Status> {
        match self.options.token {
            Some(_) => self.check_operator(&Caller::of(request)),
            None => Ok(()),
        }
    }

    /// Refuses a caller who may not see status: one from another host, without the token.
    pub(super) fn check_observer(&self, caller: &Caller) -> Result<(), Status> {
        match caller.is_local {
            true => Ok(()),
            false => self.check_operator(caller),
        }
    }

    /// Refuses a caller without the token or, if the switch has none, from another host.
    pub(super) fn check_operator(&self, caller: &Caller) -> Result<(), Status> {
        match (&self.options.token, &caller.token) {
            (Some(token), Some(shown)) if token.matches(shown) => Ok(()),
            (Some(_), Some(_)) => Err(Status::unauthenticated(
                "the token is not this switch's: check AGGSWITCH_TOKEN",
            )),
            (Some(_), None) => Err(Status::unauthenticated(
                "this switch needs its token: set AGGSWITCH_TOKEN",
            )),
            (None, _) if caller.is_local => Ok(()),
            (None, _) => Err(Status::permission_denied(
                "this switch has no token, so it is administered only from its own host",
            )),
        }
    }
}

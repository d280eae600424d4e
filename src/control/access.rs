//! Tokens, job secrets, and who may do what.

use std::fmt;
use std::io;
use std::path::Path;
use std::sync::Arc;

use subtle::ConstantTimeEq;
use tonic::metadata::MetadataValue;
use tonic::{Request, Status};

use super::Control;
use super::door::Connection;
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
    pub connection: Arc<Connection>,
    pub token: Option<Vec<u8>>,
}

impl Caller {
    pub fn of<T>(request: &Request<T>) -> Self {
        let shown = request.metadata().get_bin(TOKEN_ENTRY);
        Self {
            connection: Arc::clone(request.extensions().get().expect("it came by the door")),
            token: shown.map(|value| value.to_bytes().unwrap_or_default().into()),
        }
    }
}

impl Control {
    /// Refuses a worker that does not show the switch's token, if it has one.
    pub(super) fn check_worker(&self, caller: &Caller) -> Result<(), Status> {
        match self.options.token {
            Some(_) => self.check_operator(caller),
            None => Ok(()),
        }
    }

    /// Refuses a caller who may not see status: one from another host, without the token.
    pub(super) fn check_observer(&self, caller: &Caller) -> Result<(), Status> {
        if !caller.connection.is_local() {
            self.check_operator(caller)?;
        }
        caller.connection.touch();
        Ok(())
    }

    /// Refuses a caller without the token or, if the switch has none, any but its own user and root.
    pub(super) fn check_operator(&self, caller: &Caller) -> Result<(), Status> {
        let is_trusted = |user| [0, rustix::process::geteuid().as_raw()].contains(&user);
        match (&self.options.token, &caller.token) {
            (Some(token), Some(shown)) if token.matches(shown) => Ok(()),
            (Some(_), Some(_)) => Err(Status::unauthenticated(
                "the token is not this switch's: check AGGSWITCH_TOKEN",
            )),
            (Some(_), None) => Err(Status::unauthenticated(
                "this switch needs its token: set AGGSWITCH_TOKEN",
            )),
            (None, _) if caller.connection.user().is_some_and(is_trusted) => Ok(()),
            (None, _) => Err(Status::permission_denied(
                "this switch has no token, so only its own user and root may do that, from its own host",
            )),
        }
        .inspect(|()| caller.connection.touch())
    }

    /// The user to whom a job is kept if `caller` makes it with no secret: on a switch that only its
    /// own host can reach, and that has no token to tell users apart by.
    pub(super) fn owner(&self, caller: &Caller) -> Option<u32> {
        let is_private = self.options.token.is_none() && self.options.listen.ip().is_loopback();
        is_private.then(|| caller.connection.user())?
    }
}

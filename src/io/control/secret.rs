//! Tokens and job secrets.

use std::fmt;
use std::io;
use std::path::Path;

use subtle::ConstantTimeEq;
use tonic::Request;
use tonic::metadata::MetadataValue;

use crate::io::Explain;

/// The metadata entry in which a request shows its token.
pub const TOKEN_ENTRY: &str = "aggswitch-token-bin";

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
    pub(crate) fn expose(&self) -> &[u8] {
        &self.0
    }

    /// Whether it is `other`.
    pub(crate) fn matches(&self, other: &[u8]) -> bool {
        self.0.ct_eq(other).into()
    }

    /// A request for `message` that shows `token`.
    pub(crate) fn request<T>(token: Option<&Self>, message: T) -> Request<T> {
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

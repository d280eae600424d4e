//! Who may do what.

use std::sync::Arc;

use tonic::{Request, Status};

use super::door::Connection;
use super::{Control, Role};
use crate::io::control::TOKEN_ENTRY;

/// What is known of who made a request.
pub(super) struct Caller {
    pub connection: Arc<Connection>,
    pub token: Option<Vec<u8>>,
}

impl Caller {
    fn check_user(&self) -> Result<(), Status> {
        match self.connection.user() {
            Some(user) if [0, rustix::process::geteuid().as_raw()].contains(&user) => Ok(()),
            _ => Err(Status::permission_denied(
                "on this switch only its own user and root may do that, from its own host (a switch with a token takes that)",
            )),
        }
    }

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
        self.check_token(caller)?;
        match self.role == Role::Shard && caller.connection.is_local() {
            // Where the kernel does not say who calls, the token has to do.
            true if caller.connection.user().is_some() => caller.check_user(),
            _ => Ok(()),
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
        match (&self.options.token, self.role) {
            (Some(_), Role::Switch) => self.check_token(caller)?,
            _ => caller.check_user()?,
        }
        caller.connection.touch();
        Ok(())
    }

    fn check_token(&self, caller: &Caller) -> Result<(), Status> {
        match (&self.options.token, &caller.token) {
            (Some(token), Some(shown)) if !token.matches(shown) => Err(Status::unauthenticated(
                "the token is not this switch's: check AGGSWITCH_TOKEN",
            )),
            (Some(_), None) => Err(Status::unauthenticated(
                "this switch needs its token: set AGGSWITCH_TOKEN",
            )),
            _ => Ok(()),
        }
    }

    /// The user to whom a job is kept if `caller` makes it with no secret: on a switch that only its
    /// own host can reach, and that has no token to tell users apart by.
    pub(super) fn owner(&self, caller: &Caller) -> Option<u32> {
        let is_private = self.options.token.is_none() && self.options.listen.ip().is_loopback();
        is_private.then(|| caller.connection.user())?
    }
}

//! What the commands that speak to a running switch share.

use std::path::PathBuf;

use anyhow::ensure;

use crate::io::control::{self, Secret};
use crate::tools::admin::Admin;

#[derive(Clone, clap::Args)]
pub struct Remote {
    /// The switch
    #[arg(long, value_name = "HOST:PORT", env = "AGGSWITCH")]
    #[arg(default_value = "127.0.0.1:50099")]
    switch: String,
    /// Read the token from this file, and not from AGGSWITCH_TOKEN
    #[arg(long, value_name = "FILE", env = "AGGSWITCH_TOKEN_FILE")]
    pub token_file: Option<PathBuf>,
}

impl Remote {
    pub fn connect(&self) -> anyhow::Result<Admin> {
        let switch = self.switch.trim();
        ensure!(
            !switch.contains(','),
            "{switch:?} is several switches: choose one with --switch"
        );
        let token = Secret::token(self.token_file.as_deref())?;
        Ok(Admin::connect(control::resolve(switch)?, token)?)
    }
}

//! The command line, and what only it needs.

pub mod admin;
pub mod capture;
pub mod cli;
pub mod doctor;
pub mod inspect;
pub mod lab;
pub mod logging;
pub mod tofino;

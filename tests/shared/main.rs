//! A switch that many jobs share: who gets in, what a death does, and what an operator sees.

mod access;
mod admission;
#[path = "../common/mod.rs"]
mod common;
mod crowd;
mod death;
#[allow(dead_code, reason = "some of it is for the other program that uses it")]
#[path = "../live/harness.rs"]
mod harness;
mod hosts;
mod mutation;
mod outputs;
mod processes;
mod raw;
mod reports;
mod seeing;
#[allow(dead_code, reason = "some of it is for the simulated rack")]
#[path = "../sim/steps.rs"]
mod steps;
mod targets;

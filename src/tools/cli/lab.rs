//! `aggswitch lab`: builds a rack and runs a command on each of its hosts.

use std::ffi::OsString;
use std::os::fd::RawFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::value_parser;

use crate::client::launch::{LAB, random_id};
use crate::io::units::{parse_duration, parse_probability, parse_rate};
use crate::protocol::wire::native::MAX_WORKERS;
use crate::tools::lab::guest::Machine;
use crate::tools::lab::processes::{Processes, shell_status};
use crate::tools::lab::sweeper::{self, Sweeper};
use crate::tools::lab::{self, Host, Rack, RackOptions};

const CONTROL_PORT: u16 = 50099;
const MASTER_PORT: &str = "29500";

/// Build a rack on this machine, with a switch and N hosts, and run a command on each host
#[derive(clap::Args)]
pub struct Args {
    /// How many hosts are network namespaces
    #[arg(long, value_name = "N", required_unless_present_any = ["guests", "sweep"])]
    workers: Option<u16>,
    /// How many ranks each of those runs
    #[arg(long, value_name = "L", default_value_t = 1, value_parser = value_parser!(u16).range(1..=1024), conflicts_with = "guests")]
    ranks_per_host: u16,
    /// How many more hosts are QEMU guests with a Soft-RoCE device; they take the first ranks
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(..=32))]
    guests: Option<u16>,
    /// The guests' kernel: a folder with boot/vmlinuz-* and lib/modules
    #[arg(
        long,
        value_name = "DIR",
        env = "AGGSWITCH_GUEST_KERNEL",
        default_value = "/"
    )]
    kernel: PathBuf,
    /// The rate of each host's link, each way, such as 500mbit [default: unlimited]
    #[arg(long, value_parser = parse_rate)]
    rate: Option<u64>,
    /// Put each switch on a host of its own, with a link of this rate, instead of on the bridge
    #[arg(long, value_name = "RATE", value_parser = parse_rate)]
    switch_rate: Option<u64>,
    /// The MTU of every link
    #[arg(long, default_value_t = RackOptions::default().mtu)]
    mtu: u32,
    /// The chance, from 0 to 1, that a frame is lost in crossing the bridge (needs nft)
    #[arg(long, value_name = "P", default_value_t = 0.0, value_parser = parse_probability)]
    loss: f64,
    /// Have the kernel cut super-frames on every link, as a NIC would
    #[arg(long)]
    no_segmentation_offload: bool,
    /// Have both ends of every link merge the frames that they receive
    #[arg(long)]
    receive_offload: bool,
    /// How many switches to start; AGGSWITCH lists them all
    #[arg(long, value_name = "K", default_value_t = 1, value_parser = value_parser!(u8).range(1..=64))]
    switches: u8,
    /// Start no switch, for commands that bring their own or need none
    #[arg(long, conflicts_with_all = ["switches", "switch_rate", "switch_arg"])]
    no_switch: bool,
    /// Pass an argument on to `aggswitch run`; may be repeated
    #[arg(long, value_name = "ARG", allow_hyphen_values = true)]
    switch_arg: Vec<OsString>,
    /// How long the other ranks may go on after one fails
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = parse_duration)]
    grace: Duration,
    /// Be the sweeper of these namespaces, for the `lab` that passed them
    #[arg(long, hide = true, num_args = 1..)]
    sweep: Vec<RawFd>,
    /// The command, run with RANK, WORLD_SIZE, MASTER_ADDR, MASTER_PORT and AGGSWITCH set
    #[arg(last = true, value_name = "CMD", required_unless_present = "sweep")]
    command: Vec<OsString>,
}

/// Runs the rack, and gives 0 or the exit status of the first rank to fail.
pub fn run(args: Args) -> anyhow::Result<u8> {
    if !args.sweep.is_empty() {
        sweeper::sweep(&args.sweep)?;
        return Ok(0);
    }
    let guests = usize::from(args.guests.unwrap_or(0));
    let (hosts, each) = (
        guests + usize::from(args.workers.unwrap_or(0)),
        usize::from(args.ranks_per_host),
    );
    let world_size = hosts * each;
    let most = Rack::MAX_HOSTS;
    ensure!(
        (1..=most).contains(&hosts) && world_size <= MAX_WORKERS,
        "a rack holds from 1 to {most} hosts, with {MAX_WORKERS} ranks in all"
    );
    let machine = (guests > 0)
        .then(|| Machine::find(&args.kernel))
        .transpose()?;

    lab::become_root_in_user_namespace()?;
    let options = RackOptions {
        mtu: args.mtu,
        rate: args.rate,
        segmentation_offload: !args.no_segmentation_offload,
        receive_offload: args.receive_offload,
        loss: args.loss,
    };
    let mut rack = Rack::new(0, options)?;
    for _ in 0..guests {
        rack.add_guest_host()?;
    }
    for _ in guests..hosts {
        rack.add_host(args.rate)?;
    }
    let switches = if args.no_switch { 0 } else { args.switches };
    let switch_hosts: Vec<Option<Host>> = (0..switches)
        .map(|_| {
            args.switch_rate
                .map(|rate| rack.add_host(Some(rate)))
                .transpose()
        })
        .collect::<Result<_, _>>()?;

    let sweeper = Sweeper::start(this_program(&["lab", "--sweep"])?, &rack);
    let mut processes = Processes::new(sweeper.context("cannot start a second aggswitch")?);
    let (token, launch) = (random_id()?, random_id()?);
    let mut addresses = Vec::new();
    for (index, host) in (0..).zip(&switch_hosts) {
        let (mut switch, address) = switch_command(index, host.as_ref())?;
        switch.args(&args.switch_arg).env("AGGSWITCH_TOKEN", &token);
        processes.start_switch(
            switch,
            host.as_ref().map_or(rack.namespace(), Host::namespace),
        )?;
        addresses.push(address);
    }

    for rank in 0..world_size {
        let host = &rack.hosts()[rank / each];
        let mut command = Command::new(&args.command[0]);
        command
            .args(&args.command[1..])
            .env("RANK", rank.to_string())
            .env("LOCAL_RANK", (rank % each).to_string())
            .env("LOCAL_WORLD_SIZE", each.to_string())
            .env("WORLD_SIZE", world_size.to_string())
            .envs(
                LAB.into_iter()
                    .zip([rank.to_string(), world_size.to_string(), launch.clone()]),
            )
            // The ranks are not those of a torchrun around the lab.
            .env_remove("TORCHELASTIC_RUN_ID")
            .env("MASTER_ADDR", rack.hosts()[0].ip().to_string())
            .env("MASTER_PORT", MASTER_PORT)
            .env("GLOO_SOCKET_IFNAME", "eth0")
            .env("AGGSWITCH_TOKEN", &token);
        if args.no_switch {
            command.env_remove("AGGSWITCH");
        } else {
            command.env("AGGSWITCH", addresses.join(","));
        }
        let (command, verdict) = match &machine {
            Some(machine) if rank < guests => {
                machine.boot(host, command.env("AGGSWITCH_TRANSPORT", "verbs"))?
            }
            _ => (command, Box::new(shell_status) as _),
        };
        processes.start_rank(command, host.namespace(), verdict)?;
    }
    Ok(processes.wait(args.grace))
}

/// The command for a switch on `host`, or else on the bridge, and the address at which it takes joins.
fn switch_command(index: u8, host: Option<&Host>) -> anyhow::Result<(Command, String)> {
    let mut switch = this_program(&["run", "--json"])?;
    let address = if let Some(host) = host {
        switch.args(["--iface", "eth0"]);
        format!("{}:{CONTROL_PORT}", host.ip())
    } else {
        let ip = Rack::switch_ip(index);
        switch.args(["--bridge", Rack::BRIDGE, "--ip", &ip.to_string()]);
        format!("{}:{}", Rack::BRIDGE_IP, CONTROL_PORT + u16::from(index))
    };
    switch.args(["--listen", &address]);
    Ok((switch, address))
}

/// This program again, with `args` in place of `lab …`. What stood before `lab` is kept: under Python
/// that is the script or module, and the interpreter finds its environment from the first word.
fn this_program(args: &[&str]) -> anyhow::Result<Command> {
    let mut words = std::env::args_os();
    let mut command = Command::new(std::env::current_exe().context("cannot find this program")?);
    command.arg0(words.next().unwrap_or_default());
    command
        .args(words.take_while(|word| word != "lab"))
        .args(args);
    Ok(command)
}

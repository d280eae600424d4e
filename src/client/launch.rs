//! What a launcher says of a rank: its number, the job's size, and which launch it belongs to.
//!
//! A launch's id is the same for all its ranks and differs from that of any other launch, a rerun
//! included. An address and a port are no id: other hosts and reruns have the same.

use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::Duration;

use procfs::net::TcpState;
use procfs::process::{FDTarget, Process};

use crate::io::Explain;

/// The variables in which `aggswitch lab` gives a rank, the size and the launch's id. A launcher
/// inside the lab replaces `RANK` and `WORLD_SIZE`, and leaves these.
pub const LAB: [&str; 3] = ["AGGSWITCH_LAB_RANK", "AGGSWITCH_LAB_SIZE", "AGGSWITCH_LAB"];

/// Looks up an environment variable.
pub(super) type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

pub(super) struct Launcher {
    pub name: &'static str,
    /// The variables that hold the rank and the job's size.
    pub place: [&'static str; 2],
    /// The launch's id, if this launcher started the process.
    id: fn(Variables<'_>) -> io::Result<Option<String>>,
}

/// Inner launchers come first.
pub(super) const LAUNCHERS: [Launcher; 5] = [
    Launcher {
        name: "torchrun",
        place: ["RANK", "WORLD_SIZE"],
        id: torchrun,
    },
    Launcher {
        name: "openmpi",
        place: ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
        id: open_mpi,
    },
    Launcher {
        name: "mpich",
        place: ["PMI_RANK", "PMI_SIZE"],
        id: mpich,
    },
    Launcher {
        name: "slurm",
        place: ["SLURM_PROCID", "SLURM_NTASKS"],
        id: slurm,
    },
    Launcher {
        name: "lab",
        place: [LAB[0], LAB[1]],
        id: |get| Ok(get(LAB[2])),
    },
];

/// The name of the launcher that made this process `rank` of `workers`, and the launch's id. One
/// that numbered it otherwise may hold several such jobs, and so identifies none.
pub(super) fn identify(
    get: Variables<'_>,
    rank: usize,
    workers: usize,
) -> io::Result<Option<(&'static str, String)>> {
    for launcher in &LAUNCHERS {
        let place = launcher.place.map(|name| get(name)?.parse().ok());
        if place == [Some(rank), Some(workers)]
            && let Some(id) = (launcher.id)(get)?
        {
            return Ok(Some((launcher.name, id)));
        }
    }
    Ok(None)
}

/// The values of `needed`, if all are set, and of those of `optional` that are.
fn values(get: Variables<'_>, needed: &[&str], optional: &[&str]) -> Option<String> {
    let mut values: Vec<_> = needed.iter().map(|name| get(name)).collect::<Option<_>>()?;
    values.extend(optional.iter().filter_map(|name| get(name)));
    Some(values.join(" "))
}

/// This boot of this machine, if `local` says that the launch's `size` ranks are all here. Machines
/// made from one image share host names and process ids.
fn machine(get: Variables<'_>, local: &str, size: &str) -> String {
    (machine_id().ok().filter(|_| get(local) == get(size))).unwrap_or_default()
}

fn slurm(get: Variables<'_>) -> io::Result<Option<String>> {
    let optional = ["SLURM_CLUSTER_NAME", "SLURM_RESTART_COUNT"];
    Ok(values(get, &["SLURM_JOB_ID", "SLURM_STEP_ID"], &optional))
}

/// Before version 5 the namespace is a hash of 16 bits, and the transports' key has 128 at random.
fn open_mpi(get: Variables<'_>) -> io::Result<Option<String>> {
    let key = "OMPI_MCA_orte_precondition_transports";
    let machine = machine(get, "OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE");
    Ok(values(get, &["PMIX_NAMESPACE"], &[key]).map(|id| id + &machine))
}

/// Hydra sets no name, but tells each host's proxy the port at which `mpiexec` listens. Asking over
/// `PMI_FD` would make it take the program for an MPI one, and kill all ranks when the first ends.
fn mpich(get: Variables<'_>) -> io::Result<Option<String>> {
    let id = ancestors().find_map(|process| {
        let words = process.cmdline().ok()?;
        let after = |flag: &str| words.iter().skip_while(|word| *word != flag).nth(1);
        let mut id = format!("{} {}", after("--control-port")?, after("--pgid")?);
        if get("MPI_LOCALNRANKS") == get("PMI_SIZE") {
            // Network namespaces share a host name, and each has its own ports.
            id += &format!(" {} {}", process.pid, process.stat().ok()?.starttime);
        }
        Some(id + &machine(get, "MPI_LOCALNRANKS", "PMI_SIZE"))
    });
    Ok(id)
}

/// Its run id is "none" unless given, and its nodes may spell the master differently. But they all
/// reach one store, which lives as long as the launch, so the id is a random number kept there.
fn torchrun(get: Variables<'_>) -> io::Result<Option<String>> {
    let names = ["TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT"];
    let [Some(run), Some(host), Some(port)] = names.map(get) else {
        return Ok(None);
    };
    if get("TORCHELASTIC_USE_AGENT_STORE").as_deref() != Some("True") {
        // The rendezvous has handed every node rank 0's name, and a free port of it.
        let machine = machine(get, "LOCAL_WORLD_SIZE", "WORLD_SIZE");
        return Ok(Some(format!("{run} {host} {port} {machine}")));
    }
    let asking = format!("asking torchrun's store at {host}:{port} which launch this is");
    let port = port.parse().map_err(io::Error::other).explain(&asking)?;
    let mut id = agree_in_store((&host, port), &format!("/aggswitch/{run}")).explain(&asking)?;
    // Only now, so that the store which answered was not a rerun's at the same port.
    let connections = ancestors_connections();
    if connections.contains(&(port, false)) {
        let why = "its store has closed, so the launch that started this rank is over";
        return Err(io::Error::other(why)).explain(asking);
    }
    // Nodes count their restarts apart, so the count tells attempts apart only on one.
    if get("LOCAL_WORLD_SIZE") == get("WORLD_SIZE") {
        id.extend(get("TORCHELASTIC_RESTART_COUNT"));
    }
    // An agent is always connected to a store. With none in sight, this may be an orphan.
    Ok(connections
        .iter()
        .any(|&(_, is_open)| is_open)
        .then_some(id))
}

/// The value of `key` in a PyTorch `TCPStore`, which is set at random if it has none. The requests
/// are those of `TCPStoreBackend.hpp`, in the host's byte order.
fn agree_in_store(address: (&str, u16), key: &str) -> io::Result<String> {
    const PATIENCE: Duration = Duration::from_secs(30);
    const VALIDATE: u8 = 0;
    const COMPARE_SET: u8 = 2;
    const MAGIC: u32 = 0x3c85_f7ce;

    let mut stream = Err(io::ErrorKind::NotFound.into());
    for address in address.to_socket_addrs()? {
        stream = stream.or_else(|_| TcpStream::connect_timeout(&address, PATIENCE));
    }
    let mut stream = stream?;
    stream.set_read_timeout(Some(PATIENCE))?;

    let mut value = random_id()?.into_bytes();
    let mut request = [&[VALIDATE][..], &MAGIC.to_ne_bytes(), &[COMPARE_SET]].concat();
    // An empty expectation matches a key that is absent.
    for field in [key.as_bytes(), &[], &value] {
        request.extend((field.len() as u64).to_ne_bytes());
        request.extend(field);
    }
    stream.write_all(&request)?;
    let mut len = [0; 8];
    stream.read_exact(&mut len)?;
    if u64::from_ne_bytes(len) != value.len() as u64 {
        return Err(io::Error::other("it does not answer as a store does"));
    }
    stream.read_exact(&mut value)?;
    String::from_utf8(value).map_err(io::Error::other)
}

/// What tells this boot of this machine from any other.
pub fn machine_id() -> io::Result<String> {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id")
}

/// An id that no other launch has.
pub fn random_id() -> io::Result<String> {
    let half = || getrandom::u64().map_err(io::Error::other);
    Ok(format!("{:016x}{:016x}", half()?, half()?))
}

/// This process's parent, its parent, and so on, as far as they can be seen.
fn ancestors() -> impl Iterator<Item = Process> {
    let parent = |child: &Process| Process::new(child.stat().ok()?.ppid).ok();
    std::iter::successors(Process::myself().ok(), parent).skip(1)
}

/// The remote port of each TCP connection that an ancestor holds, and whether it is still open.
fn ancestors_connections() -> Vec<(u16, bool)> {
    let descriptors = ancestors().flat_map(|process| process.fd().into_iter().flatten());
    let held = descriptors.filter_map(|descriptor| match descriptor.ok()?.target {
        FDTarget::Socket(inode) => Some(inode),
        _ => None,
    });
    let held: std::collections::HashSet<_> = held.collect();
    let tables = [procfs::net::tcp(), procfs::net::tcp6()];
    let sockets = tables.into_iter().flatten().flatten();
    sockets
        .filter(|socket| held.contains(&socket.inode) && socket.state != TcpState::Listen)
        .map(|socket| {
            let is_open = socket.state == TcpState::Established;
            (socket.remote_address.port(), is_open)
        })
        .collect()
}

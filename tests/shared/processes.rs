//! Switches and ranks as processes, which can be killed, stopped and measured.

use std::io::{BufRead, BufReader, Read, Seek};
use std::net::SocketAddrV4;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::RwLock;
use std::time::{Duration, Instant};

use aggswitch::internals::server::status::{Diagnosis, SwitchStatus, Symptom};
use aggswitch::internals::tools::admin::Admin;
use aggswitch::{Config, Error, Group};
use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, prlimit};

use crate::harness::{aggswitch, check_sum, config, ranks};

/// Far more than anything here needs, even on a crowded machine.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Tests that take every processor write to it, and those with deadlines read it.
static PROCESSORS: RwLock<()> = RwLock::new(());

/// Waits until no other crowd, and no test with a deadline, is running.
pub fn crowd_the_machine() -> impl Sized {
    PROCESSORS.write()
}

/// Keeps the crowds away.
pub fn keep_deadlines() -> impl Sized {
    PROCESSORS.read()
}

/// What `look` gives, once it gives something.
#[track_caller]
pub fn eventually<T>(mut look: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(began.elapsed() < PATIENCE, "it never came to pass");
        std::thread::sleep(Duration::from_millis(25));
    }
}

pub fn status(switch: SocketAddrV4) -> SwitchStatus {
    Admin::connect(switch, None).unwrap().status().unwrap()
}

#[track_caller]
pub fn diagnosis(switch: SocketAddrV4, symptom: Symptom) -> Diagnosis {
    eventually(|| (status(switch).diagnoses.into_iter()).find(|found| found.symptom == symptom))
}

/// How many packets the switch has dropped for `reason`.
pub fn dropped(switch: SocketAddrV4, reason: &str) -> u64 {
    let mut drops = status(switch).drops.into_iter();
    (drops.find(|dropped| dropped.reason == reason)).map_or(0, |dropped| dropped.packets)
}

pub fn named(switch: SocketAddrV4, job: &str, rank: usize, workers: usize) -> Config {
    let mut config = config(switch, rank, workers);
    config.job = job.into();
    config
}

/// Joins every rank of a job.
pub fn join(switch: SocketAddrV4, job: &str, workers: usize) -> Vec<Group> {
    ranks(workers, |rank| {
        Group::join(&named(switch, job, rank, workers)).unwrap()
    })
}

/// Runs `work` for every group at once.
pub fn each<T: Send>(groups: &mut [Group], work: impl Fn(&mut Group) -> T + Sync) -> Vec<T> {
    let groups: Vec<_> = groups.iter_mut().map(std::sync::Mutex::new).collect();
    ranks(groups.len(), |index| {
        work(&mut groups[index].lock().unwrap())
    })
}

/// Runs a job of two, from its join to its end, and checks its sum.
pub fn a_job_succeeds(switch: SocketAddrV4, job: &str) {
    each(&mut join(switch, job, 2), |group| check_sum(group, 50_000));
}

/// Why the switch refuses a rank.
#[track_caller]
pub fn refusal(config: &Config) -> String {
    match Group::join(config).err() {
        Some(Error::Refused(reason)) => reason,
        other => panic!("the join gave {other:?}"),
    }
}

/// A child, whose standard error goes to a file. It is killed when it is dropped.
pub struct Process {
    pub child: Child,
    log: tempfile::NamedTempFile,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let log = tempfile::NamedTempFile::new().unwrap();
        let command = command.stdout(Stdio::piped()).stderr(log.reopen().unwrap());
        let child = command.spawn().unwrap();
        Self { child, log }
    }

    /// Takes over a child whose outputs the test has chosen.
    pub fn adopt(child: Child) -> Self {
        let log = tempfile::NamedTempFile::new().unwrap();
        Self { child, log }
    }

    /// A rank that runs allreduces for much longer than any test.
    pub fn rank(switch: SocketAddrV4, job: &str, rank: usize, workers: usize) -> Self {
        let mut command = aggswitch(&["bench", "allreduce", "--sizes=1MiB", "--time=10m"]);
        command.args([format!("--switch={switch}"), format!("--job={job}")]);
        // Slowly, so as to leave the processors to the other tests.
        command.env("AGGSWITCH_RATE_LIMIT", "200mbit");
        command.env("AGGSWITCH_SHARED_MEMORY", "0");
        Self::start(command.args([format!("--rank={rank}"), format!("--workers={workers}")]))
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Makes its allocations fail beyond `bytes` in all.
    pub fn cap_memory(&self, bytes: u64) {
        let (current, maximum) = (Some(bytes), Some(bytes));
        let pid = Pid::from_child(&self.child);
        prlimit(Some(pid), Resource::Data, Rlimit { current, maximum }).unwrap();
    }

    #[track_caller]
    pub fn end(&mut self) -> ExitStatus {
        eventually(|| self.child.try_wait().unwrap())
    }

    pub fn log(&self) -> String {
        let (mut file, mut text) = (self.log.as_file(), String::new());
        file.rewind().unwrap();
        file.read_to_string(&mut text).unwrap();
        text
    }

    /// Its next line of output, as JSON.
    pub fn json(&mut self) -> serde_json::Value {
        let mut line = String::new();
        let mut output = BufReader::new(self.child.stdout.as_mut().unwrap());
        output.read_line(&mut line).unwrap();
        serde_json::from_str(&line).unwrap_or_else(|_| panic!("{}", self.log()))
    }

    pub fn descriptors(&self) -> usize {
        let listing = std::fs::read_dir(format!("/proc/{}/fd", self.child.id()));
        listing.unwrap().count()
    }

    /// The KiB of memory that it holds, files apart.
    pub fn memory(&self) -> u64 {
        let text = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let (_, rest) = text.split_once("RssAnon:").unwrap();
        rest.split_whitespace().next().unwrap().parse().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Checks that every one of `survivors` fails, and gives `cause` as the reason.
#[track_caller]
pub fn all_fail(survivors: &mut [Process], cause: &str) {
    for survivor in survivors {
        assert_eq!(survivor.end().code(), Some(1));
        assert!(survivor.log().contains(cause), "{}", survivor.log());
    }
}

/// `aggswitch run`, on a free loopback port.
pub struct Switch {
    pub process: Process,
    pub address: SocketAddrV4,
    pub metrics: Option<SocketAddrV4>,
}

impl Switch {
    pub fn start(args: &[&str]) -> Self {
        Self::from(aggswitch(&["run", "--json", "--listen=127.0.0.1:0"]).args(args))
    }

    pub fn from(command: &mut Command) -> Self {
        let mut process = Process::start(command);
        let ready = process.json();
        let address = |name: &str| ready[name].as_str().map(|text| text.parse().unwrap());
        Self {
            address: address("listen").unwrap(),
            metrics: address("metrics"),
            process,
        }
    }

    /// A command that speaks to it.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = aggswitch(args);
        command.arg(format!("--switch={}", self.address));
        command
    }

    /// Starts a job of processes, and returns when it is in the middle of its collectives.
    pub fn busy_job(&self, job: &str, workers: usize) -> Vec<Process> {
        let start = |rank| Process::rank(self.address, job, rank, workers);
        let processes = (0..workers).map(start).collect();
        eventually(|| {
            let mut jobs = status(self.address).jobs.into_iter();
            jobs.find(|it| it.name.as_deref() == Some(job) && it.pipeline.completed > 50)
        });
        processes
    }
}

//! How a rank joins its job, and what launchers say about that.

use std::any::Any;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use super::error::Error;
use super::launch::{self, LAUNCHERS, Variables};
use crate::io::control::Secret;
use crate::protocol::wire::Rank;

/// How a rank's messages travel. The ranks of one job may differ in it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "tools", derive(clap::ValueEnum))]
pub enum Transport {
    /// UDP, from an ordinary socket
    #[default]
    Udp,
    /// RoCEv2 built in software, from a packet socket (needs CAP_NET_RAW)
    Roce,
    /// RoCEv2 from an RDMA device, through libibverbs
    Verbs,
}

impl FromStr for Transport {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let all = [Self::Udp, Self::Roce, Self::Verbs];
        let found = all
            .into_iter()
            .find(|known| known.to_string().eq_ignore_ascii_case(text.trim()));
        found.ok_or_else(|| format!("the transport {text:?} is not one of udp, roce, verbs"))
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&format!("{self:?}").to_lowercase())
    }
}

/// Asked about every 50 ms by a call that is waiting, on its thread, whether to give up.
#[derive(Clone)]
pub struct Interrupt(pub Arc<dyn Fn() -> bool + Send + Sync>);

impl Interrupt {
    pub(super) fn check(interrupt: Option<&Self>) -> Result<(), Error> {
        match interrupt.is_some_and(|interrupt| interrupt.0()) {
            true => Err(Error::Interrupted),
            false => Ok(()),
        }
    }
}

/// A switch that runs inside one of the job's ranks.
#[derive(Clone, Debug)]
pub(crate) struct Shard {
    pub owner: Rank,
    pub token: Option<Secret>,
    /// In its owner, what keeps it running.
    #[allow(dead_code, reason = "it is only held")]
    pub keeper: Option<Arc<dyn Any + Send + Sync>>,
}

impl fmt::Debug for Interrupt {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("Interrupt(..)")
    }
}

/// How a rank joins its job.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The switches, between commas, each `HOST[:PORT][=WEIGHT]`. Large collectives are striped over
    /// them by weight. Every rank must give them in one order.
    pub switches: String,
    /// The job's name. [`from_env`](Self::from_env) leaves it empty, which a join refuses, if
    /// nothing identifies the launch.
    pub job: String,
    /// What the launcher calls this launch. Ranks of two launches never share a job of any name.
    pub(crate) launch: String,
    /// One for each of the switches, if they are embedded shards.
    pub(crate) shards: Vec<Shard>,
    /// This worker's rank, from 0.
    pub rank: usize,
    /// How many workers the job has.
    pub workers: usize,
    /// How this rank's messages travel.
    pub transport: Transport,
    /// The RDMA device for verbs, by name or index. By default it is the one on the route to the
    /// switch. For a stock job on another transport, it is the network interface.
    pub device: Option<String>,
    /// The switches' token.
    pub token: Option<Secret>,
    /// What keeps strangers out of the job. Every rank must give the same.
    pub secret: Option<Secret>,
    /// How long to wait for a rank that is alive, in the join and in each collective.
    pub timeout: Duration,
    /// The most bits a second that this rank sends and receives.
    pub rate_limit: Option<u64>,
    /// The UDP source port of the first lane, which picks its path under ECMP. Each further lane
    /// adds one. By default they are random.
    pub source_port: Option<u16>,
    /// Whether ranks of one host fold through shared memory first. Without it, every rank talks to
    /// the switch.
    pub shared_memory: bool,
    /// Lets a program stop a call that is waiting.
    pub interrupt: Option<Interrupt>,
}

impl Config {
    /// The defaults: UDP, no token and a timeout of 10 minutes.
    pub fn new(
        switches: impl ToString,
        job: impl Into<String>,
        rank: usize,
        workers: usize,
    ) -> Self {
        Self {
            switches: switches.to_string(),
            job: job.into(),
            launch: String::new(),
            shards: Vec::new(),
            rank,
            workers,
            transport: Transport::default(),
            device: None,
            token: None,
            secret: None,
            timeout: Duration::from_secs(600),
            rate_limit: None,
            source_port: None,
            shared_memory: true,
            interrupt: None,
        }
    }

    /// What the environment says: the rank and size of a launcher, and the `AGGSWITCH` variables.
    pub fn from_env() -> Result<Self, Error> {
        Self::from_env_or(None, None)
    }

    /// As [`from_env`](Self::from_env), but a rank or size that is given needs no launcher.
    pub fn from_env_or(rank: Option<usize>, workers: Option<usize>) -> Result<Self, Error> {
        Self::unidentified(rank, workers)?.identified(&variable)
    }

    /// What the environment says, with no word from a launcher on which launch this is.
    pub(crate) fn unidentified(rank: Option<usize>, workers: Option<usize>) -> Result<Self, Error> {
        Self::from_variables(rank, workers, &variable)
    }

    /// Finds the launch, and names the job after it unless it has a name.
    fn identified(mut self, get: Variables<'_>) -> Result<Self, Error> {
        let found = match self.workers {
            1 => Some(("single", launch::random_id()?)),
            _ => launch::identify(get, self.rank, self.workers)?,
        };
        if let Some((launcher, id)) = found {
            if self.job.is_empty() {
                self.job = format!("{launcher}-{:08x}", crc32fast::hash(id.as_bytes()));
            }
            self.launch = id;
        }
        Ok(self)
    }

    fn from_variables(
        rank: Option<usize>,
        workers: Option<usize>,
        get: Variables<'_>,
    ) -> Result<Self, Error> {
        fn parse<T, E: fmt::Display>(
            name: &str,
            get: impl Fn(&str) -> Option<String>,
            parser: impl Fn(&str) -> Result<T, E>,
        ) -> Result<Option<T>, Error> {
            let invalid = |text: &str, why: E| Error::Invalid(format!("{name}={text:?}: {why}"));
            get(name)
                .map(|text| parser(&text).map_err(|why| invalid(&text, why)))
                .transpose()
        }

        let is_set = |names: &[&str; 2]| names.iter().all(|name| get(name).is_some());
        let places = LAUNCHERS.map(|launcher| launcher.place);
        let names = places.into_iter().find(is_set).unwrap_or(places[0]);
        let number = |given: Option<usize>, name| {
            match given {
            Some(number) => Ok(number),
            None => parse(name, get, str::parse)?.ok_or_else(|| {
                Error::Invalid(format!("{name} is not set: give the rank and the job's size, or start under torchrun, mpirun or srun"))
            }),
        }
        };
        let mut config = Self::new(
            get("AGGSWITCH").unwrap_or("127.0.0.1".into()),
            get("AGGSWITCH_JOB").unwrap_or_default(),
            number(rank, names[0])?,
            number(workers, names[1])?,
        );
        config.transport = parse("AGGSWITCH_TRANSPORT", get, str::parse)?.unwrap_or_default();
        config.device = get("AGGSWITCH_DEVICE");
        config.token = match get("AGGSWITCH_TOKEN_FILE") {
            Some(file) => Secret::token(Some(file.as_ref()))?,
            None => get("AGGSWITCH_TOKEN").and_then(Secret::new),
        };
        config.secret = get("AGGSWITCH_JOB_SECRET").and_then(Secret::new);
        config.timeout = parse("AGGSWITCH_TIMEOUT", get, crate::io::units::parse_duration)?
            .unwrap_or(config.timeout);
        config.rate_limit = parse("AGGSWITCH_RATE_LIMIT", get, crate::io::units::parse_rate)?;
        let switch = |text: &str| match &*text.to_lowercase() {
            "1" | "true" | "on" | "yes" => Ok(true),
            "0" | "false" | "off" | "no" => Ok(false),
            _ => Err("it is 0 or 1"),
        };
        config.shared_memory = parse("AGGSWITCH_SHARED_MEMORY", get, switch)?.unwrap_or(true);
        config.source_port = parse("AGGSWITCH_SOURCE_PORT", get, str::parse)?;
        Ok(config)
    }

    /// Each switch with its weight.
    pub(super) fn weighted_switches(&self) -> Result<Vec<(&str, u16)>, Error> {
        let entries = self
            .switches
            .split(',')
            .map(str::trim)
            .filter(|entry| !entry.is_empty());
        let switches = entries.map(|entry| {
            let (address, weight) = entry.split_once('=').unwrap_or((entry, "1"));
            let weight = weight.trim().parse().ok().filter(|&weight| weight > 0);
            let weight = weight.ok_or_else(|| format!("the weight in {entry:?} is not 1 to 65535"));
            Ok((address.trim(), weight.map_err(Error::Invalid)?))
        });
        let switches: Vec<_> = switches.collect::<Result<_, Error>>()?;
        match switches.len() {
            1..=MAX_SWITCHES => Ok(switches),
            count => Err(Error::Invalid(format!(
                "a job has 1 to {MAX_SWITCHES} switches, not {count}"
            ))),
        }
    }
}

/// The value of an environment variable that is set and not blank.
pub fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?;
    Some(value.to_string_lossy().trim().to_owned()).filter(|value| !value.is_empty())
}

/// The most switches that one job is striped over.
pub const MAX_SWITCHES: usize = 256;

#[cfg(test)]
mod tests {
    use super::*;

    fn config(variables: &[(&str, &str)]) -> Result<Config, Error> {
        let get = |name: &str| {
            variables
                .iter()
                .find(|(key, _)| *key == name)
                .map(|(_, value)| value.to_string())
        };
        Config::from_variables(None, None, &get)?.identified(&get)
    }

    #[test]
    fn every_launcher_gives_rank_and_size_and_the_inner_one_counts() {
        for [rank, size] in LAUNCHERS[..4].iter().map(|launcher| launcher.place) {
            let config = config(&[
                (rank, "2"),
                (size, "5"),
                ("SLURM_PROCID", "0"),
                ("SLURM_NTASKS", "1"),
            ])
            .unwrap();
            assert_eq!((config.rank, config.workers), (2, 5), "{rank}");
        }
    }

    #[test]
    fn a_launch_is_its_launchers_and_not_an_exported_address() {
        let step = |step, rank, size| {
            let config = config(&[
                ("MASTER_ADDR", "node0"),
                ("MASTER_PORT", "29500"),
                ("RANK", rank),
                ("WORLD_SIZE", size),
                ("SLURM_PROCID", rank),
                ("SLURM_NTASKS", "2"),
                ("SLURM_JOB_ID", "7"),
                ("SLURM_STEP_ID", step),
            ]);
            config.unwrap().job
        };
        assert_eq!(step("0", "0", "2"), step("0", "1", "2"));
        assert_ne!(step("0", "0", "2"), step("1", "0", "2"));
        // Each task started ranks of its own.
        assert_eq!(step("0", "0", "4"), "");
        assert_ne!(step("0", "0", "1"), step("0", "0", "1"));
    }

    #[test]
    fn a_bad_variable_is_named() {
        let error = config(&[("RANK", "one"), ("WORLD_SIZE", "2")]).unwrap_err();
        assert!(error.to_string().starts_with("RANK=\"one\""), "{error}");
        assert!(config(&[]).unwrap_err().to_string().contains("torchrun"));
    }

    #[test]
    fn switches_have_weights() {
        let config = Config::new("a:1, b:2 = 3,", "job", 0, 1);
        assert_eq!(
            config.weighted_switches().unwrap(),
            [("a:1", 1), ("b:2", 3)]
        );
        for bad in ["", "a=0", "a=x"] {
            assert!(
                Config::new(bad, "job", 0, 1).weighted_switches().is_err(),
                "{bad}"
            );
        }
    }
}

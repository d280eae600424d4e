//! Which packets get which faults, and how people write that: `loss=5%,rank=1,direction=down`.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use crate::io::units::{parse_duration, parse_probability};
use crate::protocol::faults::Faults;
use crate::protocol::switch::{JobId, WorkerId};
use crate::protocol::wire::native::MAX_WORKERS;
use crate::protocol::wire::{Direction, Rank};

const MAX_DELAY: Duration = Duration::from_secs(60);
const KEYS: &str = "loss, duplicate, reorder, corrupt, delay, job, rank and direction";

/// Faults for some packets. A field that is `None` matches all.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct FaultRule {
    /// The job.
    pub job: Option<JobId>,
    /// The rank.
    pub rank: Option<Rank>,
    /// The direction.
    pub direction: Option<Direction>,
    /// What happens to them.
    pub faults: Faults,
}

impl FaultRule {
    /// Whether it is for a packet that goes in `direction`, from or to `worker`.
    pub(super) fn matches(&self, worker: Option<WorkerId>, direction: Direction) -> bool {
        self.direction.is_none_or(|only| only == direction)
            && (self.job.is_none() || self.job == worker.map(|worker| worker.job))
            && (self.rank.is_none() || self.rank == worker.map(|worker| worker.rank))
    }

    fn set(&mut self, key: &str, value: &str) -> Result<(), String> {
        let faults = &mut self.faults;
        match key {
            "loss" => faults.loss = parse_probability(value)?,
            "duplicate" => faults.duplicate = parse_probability(value)?,
            "reorder" => faults.reorder = parse_probability(value)?,
            "corrupt" => faults.corrupt = parse_probability(value)?,
            "delay" => match parse_duration(value)? {
                delay if delay <= MAX_DELAY => faults.delay = delay,
                _ => return Err(format!("a delay is at most {MAX_DELAY:?}")),
            },
            "job" => {
                let invalid = |_| format!("{value:?} is not a job's number, as status shows it");
                self.job = Some(value.parse().map_err(invalid)?);
            }
            "rank" => match value.parse() {
                Ok(rank) if usize::from(rank) < MAX_WORKERS => self.rank = Some(rank),
                _ => return Err(format!("{value:?} is not a rank")),
            },
            "direction" => match value {
                "up" => self.direction = Some(Direction::Up),
                "down" => self.direction = Some(Direction::Down),
                "both" => self.direction = None,
                _ => return Err(format!("{value:?} is not up (to the switch), down or both")),
            },
            _ => return Err(format!("{key:?} is none of {KEYS}")),
        }
        Ok(())
    }
}

impl FromStr for FaultRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (text, mut rule, mut keys) = (text.to_lowercase(), Self::default(), Vec::new());
        for part in text.trim().trim_end_matches(',').split(',') {
            let Some((key, value)) = part.split_once('=') else {
                return Err(format!("{part:?} is not a setting such as loss=5%"));
            };
            if keys.contains(&key.trim()) {
                return Err(format!("{} is given twice in one rule", key.trim()));
            }
            rule.set(key.trim(), value.trim())?;
            keys.push(key.trim());
        }
        let is_selector = |key: &&str| ["job", "rank", "direction"].contains(key);
        match keys.iter().all(is_selector) {
            true => Err("the rule names no fault: add one such as loss=5%".into()),
            false => Ok(rule),
        }
    }
}

impl fmt::Display for FaultRule {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let faults = &self.faults;
        let chances = [
            ("loss", faults.loss),
            ("duplicate", faults.duplicate),
            ("reorder", faults.reorder),
            ("corrupt", faults.corrupt),
        ];
        let chances = chances.into_iter().filter(|&(_, chance)| chance > 0.0);
        let mut parts: Vec<_> = chances.map(|(key, p)| format!("{key}={p}")).collect();
        if !faults.delay.is_zero() {
            parts.push(format!("delay={:?}", faults.delay));
        } else if parts.is_empty() {
            parts.push("loss=0".into());
        }
        parts.extend(self.job.map(|job| format!("job={job}")));
        parts.extend(self.rank.map(|rank| format!("rank={rank}")));
        parts.extend(self.direction.map(|direction| match direction {
            Direction::Up => "direction=up".into(),
            Direction::Down => "direction=down".into(),
        }));
        out.write_str(&parts.join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_are_read_as_people_type_them_and_as_they_are_shown() {
        for (typed, shown) in [
            ("loss=5%", "loss=0.05"),
            (" Rank = 1, LOSS=1 ,", "loss=1,rank=1"),
            ("loss=0,job=3,direction=both", "loss=0,job=3"),
            ("direction=up,delay=500us", "delay=500µs,direction=up"),
            ("corrupt=1e-3,reorder=.5", "reorder=0.5,corrupt=0.001"),
        ] {
            let rule: FaultRule = typed.parse().unwrap();
            assert_eq!(rule.to_string(), shown);
            assert_eq!(shown.parse(), Ok(rule));
        }
    }

    #[test]
    fn a_wrong_rule_names_its_fault() {
        for (text, why) in [
            ("", "not a setting"),
            ("los=1", "none of loss"),
            ("loss=5", "not a probability"),
            ("loss=1,loss=0", "twice"),
            ("rank=1", "no fault"),
            ("loss=1,rank=1024", "not a rank"),
            ("delay=2h", "at most"),
            ("loss=1,job=mine", "job's number"),
        ] {
            let error = text.parse::<FaultRule>().unwrap_err();
            assert!(error.contains(why), "{text}: {error}");
        }
    }
}

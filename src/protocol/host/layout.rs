//! Which ranks share a host.

use crate::protocol::collective::Tiers;
use crate::protocol::wire::Rank;

/// A job's ranks by host. Hosts are in the order of their lowest ranks, which is the order of folding.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    hosts: Vec<Vec<Rank>>,
    /// For each rank, its host and its place there.
    places: Vec<(usize, usize)>,
    largest: usize,
}

impl Layout {
    /// The layout in which ranks share a host if they have the same label.
    pub fn new(labels: &[Rank]) -> Self {
        let (mut hosts, mut numbers) = (Vec::<Vec<Rank>>::new(), std::collections::BTreeMap::new());
        let place = |(rank, label)| {
            let host = *numbers.entry(label).or_insert(hosts.len());
            hosts.resize(numbers.len(), Vec::new());
            hosts[host].push(rank);
            (host, hosts[host].len() - 1)
        };
        Self {
            places: (0..).zip(labels).map(place).collect(),
            largest: hosts.iter().map(Vec::len).max().unwrap_or(0),
            hosts,
        }
    }

    /// The layout in which each of so many `ranks` is a host.
    pub fn apart(ranks: usize) -> Self {
        Self::new(&Vec::from_iter(0..ranks as Rank))
    }

    /// The ranks of each host, in rising order.
    #[inline]
    pub fn hosts(&self) -> &[Vec<Rank>] {
        &self.hosts
    }

    /// The host of `rank`, and how many lower ranks that has.
    #[inline]
    pub fn place(&self, rank: Rank) -> (usize, usize) {
        self.places[usize::from(rank)]
    }

    /// All that a switch needs to know of it.
    #[inline]
    pub fn tiers(&self) -> Tiers {
        Tiers {
            ranks: self.places.len(),
            largest_host: self.largest,
        }
    }
}

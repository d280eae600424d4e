//! An exhaustive search of the states of a switch, its workers and the network between them.
//!
//! The network is the set of all packets ever sent. Any of them may arrive at any time, again and
//! again or never, which is every schedule of loss, duplication and reordering. So a state can do all
//! that one with the same nodes and fewer packets can, and only the former is explored.
//!
//! A node is the real code, and its state is all that it gives a hasher. It runs once for each distinct state
//! and input; the search itself works on numbers.

use std::collections::VecDeque;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use crate::protocol::state::bytes_of;

pub const WRONG_SUM: &str = "a rank got a wrong sum";
/// The timeouts, for each worker, within which a job must finish on a network that behaves.
const RECOVERY_ROUNDS: usize = 16;

/// A packet, and the rank that it is from or for.
pub type Packet = (usize, Vec<u8>);

/// A node after some inputs.
#[derive(Default)]
pub struct Outcome {
    /// From [`bytes_of`](crate::protocol::state::bytes_of).
    pub state: Vec<u8>,
    /// What it sent on the last input.
    pub sent: Vec<Packet>,
    pub is_done: bool,
    /// Whether it has asked again more often than the search is to follow.
    pub is_past_bound: bool,
    pub error: Option<String>,
}

pub trait Model {
    fn workers(&self) -> usize;

    /// A new switch, after `inputs`.
    fn switch(&self, inputs: &[&Packet]) -> Outcome;

    /// A new worker, after `inputs`. `None` is its next timeout.
    fn worker(&self, rank: usize, inputs: &[Option<&Packet>]) -> Outcome;
}

#[derive(Debug)]
#[allow(dead_code, reason = "the fields are there to be printed")]
pub enum Verdict {
    Holds { states: usize, node_states: usize },
    Wrong { why: String, trace: Vec<String> },
    Hangs { trace: Vec<String> },
}

/// A packet's number, or `None` for a timeout.
type Input = Option<usize>;
/// The next state of a node, and the packets that it sent.
type Step = (usize, Rc<[usize]>);
/// The state of each worker, and last of the switch.
type Nodes = Vec<usize>;

#[derive(Clone, Copy, Default, PartialEq)]
struct Network([u64; 16]);

impl Network {
    fn add(&mut self, packets: &[usize]) {
        packets
            .iter()
            .for_each(|packet| self.0[packet / 64] |= 1 << (packet % 64));
    }

    fn has(&self, packet: usize) -> bool {
        self.0[packet / 64] >> (packet % 64) & 1 == 1
    }

    fn covers(&self, other: &Self) -> bool {
        self.0
            .iter()
            .zip(other.0)
            .all(|(own, other)| other & !own == 0)
    }
}

struct State {
    nodes: Nodes,
    network: Network,
    /// The state before, and which node got what.
    cause: Option<(usize, usize, Input)>,
}

/// The real code's behaviour, as far as it has been asked for.
struct Table<'a, M> {
    model: &'a M,
    /// Each packet, with the node that it is for.
    packets: Vec<(usize, Packet)>,
    /// Each state of a node, with inputs that lead to it.
    states: Vec<(Vec<Input>, Outcome)>,
    numbers: FxHashMap<(usize, Vec<u8>), usize>,
    steps: FxHashMap<(usize, Input), Step>,
}

impl<M: Model> Table<'_, M> {
    /// The state of `node` after `history`, and what it sent last.
    fn run(&mut self, node: usize, history: Vec<Input>) -> Step {
        let switch = self.model.workers();
        let inputs = history
            .iter()
            .map(|input| input.map(|packet| &self.packets[packet].1));
        let mut outcome = match node == switch {
            true => self.model.switch(&Vec::from_iter(inputs.flatten())),
            false => self.model.worker(node, &Vec::from_iter(inputs)),
        };
        let sent = outcome.sent.drain(..).map(|packet| {
            let packet = (if node == switch { packet.0 } else { switch }, packet);
            let known = self.packets.iter().position(|known| *known == packet);
            known.unwrap_or_else(|| {
                self.packets.push(packet);
                self.packets.len() - 1
            })
        });
        let sent = sent.collect();
        let state = bytes_of(&(std::mem::take(&mut outcome.state), &outcome.error));
        let number = self.numbers.entry((node, state)).or_insert_with(|| {
            self.states.push((history, outcome));
            self.states.len() - 1
        });
        (*number, sent)
    }

    fn step(&mut self, node: usize, state: usize, input: Input) -> Step {
        if let Some(step) = self.steps.get(&(state, input)) {
            return step.clone();
        }
        let step = self.run(node, [&self.states[state].0[..], &[input]].concat());
        self.steps.insert((state, input), step.clone());
        step
    }

    /// Everything that can happen next: which node gets what.
    fn events(&self, network: &Network) -> Vec<(usize, Input)> {
        let arrivals = (0..self.packets.len()).filter(|&packet| network.has(packet));
        let arrivals = arrivals.map(|packet| (self.packets[packet].0, Some(packet)));
        arrivals
            .chain((0..self.model.workers()).map(|rank| (rank, None)))
            .collect()
    }

    /// Adds what nodes can be made to send without changing their state.
    fn saturate(&mut self, nodes: &Nodes, network: &mut Network) {
        let mut before = Network::default();
        while std::mem::replace(&mut before, *network) != *network {
            for (node, input) in self.events(network) {
                let (next, sent) = self.step(node, nodes[node], input);
                if next == nodes[node] {
                    network.add(&sent);
                }
            }
        }
    }

    /// Whether the job finishes if all that is on its way is lost, and nothing after that.
    fn recovers(&mut self, mut nodes: Nodes) -> bool {
        let workers = self.model.workers();
        for rank in (0..workers).cycle().take(RECOVERY_ROUNDS * workers) {
            let mut queue = VecDeque::from([(rank, None)]);
            while let Some((node, input)) = queue.pop_front() {
                let (next, sent) = self.step(node, nodes[node], input);
                nodes[node] = next;
                queue.extend(
                    sent.iter()
                        .map(|&packet| (self.packets[packet].0, Some(packet))),
                );
            }
        }
        nodes[..workers]
            .iter()
            .all(|&state| self.states[state].1.is_done)
    }

    fn trace(&self, states: &[State], last: Option<(usize, usize, Input)>) -> Vec<String> {
        let causes = std::iter::successors(last, |&(before, ..)| states[before].cause);
        let line = |(_, node, input): (usize, usize, Input)| match input {
            None => format!("rank {node} times out"),
            Some(packet) => match self.packets[packet].1.0 {
                rank if rank == node => format!("rank {rank} gets packet {packet}"),
                rank => format!("the switch gets packet {packet}, from rank {rank}"),
            },
        };
        Vec::from_iter(causes.map(line)).into_iter().rev().collect()
    }
}

/// Searches every state of `model`, breadth first.
pub fn check(model: &impl Model) -> Verdict {
    let mut table = Table {
        model,
        packets: Vec::new(),
        states: Vec::new(),
        numbers: FxHashMap::default(),
        steps: FxHashMap::default(),
    };
    let mut network = Network::default();
    let start = (0..=model.workers()).map(|node| table.run(node, Vec::new()));
    let start = start.inspect(|(_, sent)| network.add(sent));
    let nodes = start.map(|(state, _)| state).collect();
    let mut states = vec![State {
        nodes,
        network,
        cause: None,
    }];
    // For each state of the nodes, the states whose networks no other's covers.
    let mut widest = FxHashMap::from_iter([(states[0].nodes.clone(), vec![0])]);

    let mut index = 0;
    while let Some(State { nodes, network, .. }) = states.get(index) {
        let (nodes, mut network) = (nodes.clone(), *network);
        index += 1;
        if !widest[&nodes].contains(&(index - 1)) {
            continue;
        }
        table.saturate(&nodes, &mut network);
        states[index - 1].network = network;
        for (node, input) in table.events(&network) {
            let (next, sent) = table.step(node, nodes[node], input);
            let (outcome, cause) = (&table.states[next].1, Some((index - 1, node, input)));
            if let Some(why) = outcome.error.clone() {
                let trace = table.trace(&states, cause);
                return Verdict::Wrong { why, trace };
            } else if next == nodes[node] || outcome.is_past_bound {
                continue;
            }
            let (mut nodes, mut network) = (nodes.clone(), network);
            nodes[node] = next;
            network.add(&sent);
            let rivals = widest.entry(nodes.clone()).or_default();
            if !rivals
                .iter()
                .any(|&rival| states[rival].network.covers(&network))
            {
                rivals.retain(|&rival| !network.covers(&states[rival].network));
                rivals.push(states.len());
                states.push(State {
                    nodes,
                    network,
                    cause,
                });
            }
        }
    }

    let node_states = table.states.len();
    match widest
        .into_iter()
        .find(|(nodes, _)| !table.recovers(nodes.clone()))
    {
        Some((_, stuck)) => Verdict::Hangs {
            trace: table.trace(&states, states[stuck[0]].cause),
        },
        None => Verdict::Holds {
            states: states.len(),
            node_states,
        },
    }
}

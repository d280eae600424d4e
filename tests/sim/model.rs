//! The host tier's synchronisation, in every order and with every staleness that loom can find.
//!
//! Its flags are loom's atomics and each cache line of its buffers is watched for races. A rank
//! sleeps whenever it may, so a ring that is lost shows as a deadlock.

use std::ops::Range;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use aggswitch::internals::protocol::collective::{Call, Collective};
use aggswitch::internals::protocol::host::{Board, HostTier, Layout, Shape};
use aggswitch::internals::protocol::reduce::DataType;
use aggswitch::internals::protocol::worker::{Buffers, Tensor, Tensors};
use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicU64, fence};
use loom::thread::Thread;

const LINE: usize = 64;

struct Memory {
    words: Vec<AtomicU64>,
    /// Loom does not see these locks, so they order nothing.
    lines: Vec<Mutex<UnsafeCell<()>>>,
    ranks: Mutex<Vec<Thread>>,
}

/// Only accesses matter here, so each rank has bytes of its own.
struct Watched(Arc<Memory>, Vec<u8>);

impl Board for Watched {
    fn load(&self, word: usize, order: Ordering) -> u64 {
        self.0.words[word].load(order)
    }

    fn store(&self, word: usize, value: u64, order: Ordering) {
        self.0.words[word].store(value, order);
    }

    fn fence(&self) {
        fence(Ordering::SeqCst);
    }

    fn ring(&self) {
        let (ranks, own) = (
            self.0.ranks.lock().unwrap().clone(),
            loom::thread::current().id(),
        );
        ranks
            .iter()
            .filter(|rank| rank.id() != own)
            .for_each(Thread::unpark);
    }

    fn bytes(&self) -> &[u8] {
        &self.1
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.1
    }

    fn note(&self, range: &Range<usize>, writes: bool) {
        for line in self.0.lines[range.start / LINE..range.end.div_ceil(LINE)]
            .iter()
            .filter(|_| !range.is_empty())
        {
            match writes {
                true => line.lock().unwrap().with_mut(|_| ()),
                false => line.lock().unwrap().with(|_| ()),
            }
        }
    }
}

/// Runs `calls` of so many bytes on the first host of `labels`, whose leader plays the switch too.
fn check(
    labels: &'static [u16],
    round: usize,
    preemptions: usize,
    calls: &'static [(Collective, usize)],
) {
    let mut model = loom::model::Builder::new();
    (model.preemption_bound, model.max_branches) = (Some(preemptions), 100_000);
    model.check(move || {
        let layout = Layout::new(labels);
        let shape = Shape::with(&layout, 0, round, 1);
        let memory = Arc::new(Memory {
            words: (0..shape.words()).map(|_| AtomicU64::new(0)).collect(),
            lines: (0..shape.bytes() / LINE)
                .map(|_| UnsafeCell::new(()).into())
                .collect(),
            ranks: Vec::new().into(),
        });
        let start = |&rank: &u16| {
            let board = Watched(memory.clone(), vec![0; shape.bytes()]);
            let tier = HostTier::new(board, shape, layout.clone(), rank);
            let thread = loom::thread::Builder::new().stack_size(1 << 16);
            thread.spawn(move || be_a_rank(tier, rank, calls)).unwrap()
        };
        for rank in Vec::from_iter(layout.hosts()[0].iter().map(start)) {
            rank.join().unwrap();
        }
    });
}

fn be_a_rank(mut tier: HostTier<Watched>, rank: u16, calls: &[(Collective, usize)]) {
    tier.board()
        .0
        .ranks
        .lock()
        .unwrap()
        .push(loom::thread::current());
    let (ranks, is_leader) = (
        tier.layout().tiers().ranks,
        rank == 0 && tier.layout().hosts().len() > 1,
    );
    for &(collective, len) in calls {
        let (call, blocks) = (
            Call::new(collective, DataType::U8, len as u64),
            collective.blocks(ranks),
        );
        let (input, mut output) = (vec![0; blocks.0 * len], vec![0; blocks.1 * len]);
        let mut tensors =
            vec![Tensor::new(call, rank, ranks, Buffers::Apart(&input, &mut output)).unwrap()];
        tier.begin(0, call);
        while tier.oldest().is_some() {
            let mut any = tier.turn(&mut tensors).unwrap();
            while is_leader && let Some((round, ..)) = tier.outbound() {
                tier.get(round);
                tier.returned(None);
                any = true;
            }
            if !any && tier.may_sleep(is_leader) {
                loom::thread::park();
            }
        }
    }
}

#[test]
fn short_rounds_reuse_their_buffers_with_no_race_and_no_lost_ring() {
    use Collective::*;
    check(
        &[0, 0],
        64,
        2,
        &[
            (Allreduce, 64),
            (Broadcast, 64),
            (Allreduce, 64),
            (Allgather, 32 * 2),
        ],
    );
    check(&[0, 0, 0], 64, 1, &[(Allreduce, 64), (Barrier, 0)]);
}

#[test]
fn so_do_rounds_that_are_folded_slice_by_slice() {
    check(&[0, 0], 4224, 2, &[(Collective::Allreduce, 3 * 4224)]);
}

#[test]
fn so_do_rounds_that_go_through_a_switch() {
    check(&[0, 0, 1], 128, 2, &[(Collective::Allreduce, 3 * 128)]);
}

//! What programs call: join a job, then run collectives.

mod background;
mod config;
mod error;
mod join;
mod lanes;
pub(crate) mod launch;
mod session;
mod stock;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytemuck::{cast_slice, cast_slice_mut};

use self::background::Background;
pub use self::background::Handle;
pub use self::config::{Config, Interrupt, MAX_SWITCHES, Transport};
pub use self::error::Error;
use self::lanes::{CHECK_EVERY, Lanes};
use self::session::Fate;
pub use self::stock::StockGroup;
use crate::collective::{Call, Collective, WireFormat};
use crate::port::fork;
use crate::reduce::{DataType, Element, Op};
use crate::wire::Rank;
use crate::worker::{Buffers, Stats, Tensor};

/// One rank of a job.
///
/// Every rank must make the same calls in the same order. A call gives the exact result, the same
/// on every rank and in every run, or an [`Error`] that names the cause. Dropping the group waits
/// for the work that it has [started](Self::start), and leaves the job.
///
/// ```
/// use aggswitch::{Config, Group, Op, Server};
///
/// let switch = Server::on_loopback()?;
/// let rank = |rank: usize| {
///     let config = Config::new(switch.address(), "example", rank, 2);
///     std::thread::spawn(move || {
///         let mut group = Group::join(&config)?;
///         let mut values = [1.0, rank as f32];
///         group.allreduce(&mut values, Op::Sum)?;
///         Ok::<_, aggswitch::Error>(values)
///     })
/// };
/// for thread in [rank(0), rank(1)] {
///     assert_eq!(thread.join().unwrap()?, [2.0, 1.0]);
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Group {
    /// First, so that its work ends before the rank leaves.
    background: Option<Background>,
    shared: Arc<Shared>,
    wire: WireFormat,
}

struct Shared {
    lanes: Mutex<Lanes>,
    fate: Arc<Fate>,
    rank: Rank,
    workers: usize,
    interrupt: Option<Interrupt>,
    generation: u64,
}

/// Ends a job from any thread.
#[derive(Clone, Debug)]
pub struct Canceller(Arc<Fate>);

impl Canceller {
    /// Makes the collective that is running, and every later one, fail with [`Error::Interrupted`].
    pub fn cancel(&self) {
        self.0.fail(Error::Interrupted);
    }

    /// As [`cancel`](Self::cancel), but with [`Error::Aborted`] and a reason for the other ranks.
    pub fn abort(&self, reason: impl Into<String>) {
        self.0.fail(Error::Aborted(reason.into()));
    }
}

impl Group {
    /// Joins a job, and returns when all its ranks have.
    pub fn join(config: &Config) -> Result<Self, Error> {
        let lanes = Lanes::join(config)?;
        let shared = Shared {
            fate: Arc::clone(&lanes.session.fate),
            lanes: Mutex::new(lanes),
            rank: config.rank as Rank,
            workers: config.workers,
            interrupt: config.interrupt.clone(),
            generation: fork::generation(),
        };
        Ok(Self {
            background: None,
            shared: Arc::new(shared),
            wire: WireFormat::Exact,
        })
    }

    /// This worker's rank.
    pub fn rank(&self) -> usize {
        self.shared.rank.into()
    }

    /// How many workers the job has.
    pub fn workers(&self) -> usize {
        self.shared.workers
    }

    /// Replaces `data` on every rank with the reduction of all ranks' `data`.
    pub fn allreduce<T: Element>(&mut self, data: &mut [T], op: Op) -> Result<(), Error> {
        let call = self.reduction::<T>(Collective::Allreduce, data.len(), op);
        self.run(call, Buffers::InPlace(cast_slice_mut(data)))
    }

    /// As [`allreduce`](Self::allreduce), but leaves `input` as it is.
    pub fn allreduce_into<T: Element>(
        &mut self,
        input: &[T],
        output: &mut [T],
        op: Op,
    ) -> Result<(), Error> {
        let call = self.reduction::<T>(Collective::Allreduce, input.len(), op);
        self.run(call, apart(input, output))
    }

    /// Replaces `data` on the rank `root` with the reduction of all ranks' `data`.
    pub fn reduce<T: Element>(&mut self, data: &mut [T], op: Op, root: usize) -> Result<(), Error> {
        let call = self.reduction::<T>(Collective::Reduce, data.len(), op);
        let call = self.rooted(call, root)?;
        self.run(call, Buffers::InPlace(cast_slice_mut(data)))
    }

    /// Replaces `data` on every rank with that of the rank `root`.
    pub fn broadcast<T: Element>(&mut self, data: &mut [T], root: usize) -> Result<(), Error> {
        let call = Call::new(Collective::Broadcast, T::TYPE, data.len() as u64);
        let call = self.rooted(call, root)?;
        self.run(call, Buffers::InPlace(cast_slice_mut(data)))
    }

    /// Fills `output` with all ranks' `input`, in rank order.
    pub fn allgather<T: Element>(&mut self, input: &[T], output: &mut [T]) -> Result<(), Error> {
        let call = Call::new(Collective::Allgather, T::TYPE, input.len() as u64);
        self.run(call, apart(input, output))
    }

    /// Fills `output` with this rank's block of the reduction of all ranks' `input`, which has a
    /// block for each rank.
    pub fn reduce_scatter<T: Element>(
        &mut self,
        input: &[T],
        output: &mut [T],
        op: Op,
    ) -> Result<(), Error> {
        let call = self.reduction::<T>(Collective::ReduceScatter, output.len(), op);
        self.run(call, apart(input, output))
    }

    /// Sends block r of `input` to rank r, and fills block r of `output` from rank r.
    pub fn all_to_all<T: Element>(&mut self, input: &[T], output: &mut [T]) -> Result<(), Error> {
        let call = Call::new(
            Collective::AllToAll,
            T::TYPE,
            (input.len() / self.workers()) as u64,
        );
        self.run(call, apart(input, output))
    }

    /// Returns when every rank has called it.
    pub fn barrier(&mut self) -> Result<(), Error> {
        self.run(
            Call::new(Collective::Barrier, DataType::U8, 0),
            Buffers::InPlace(&mut []),
        )
    }

    /// Runs any collective on bytes: for callers whose types are known only at run time.
    pub fn run(&mut self, call: Call, buffers: Buffers<'_>) -> Result<(), Error> {
        let tensor = Tensor::new(call, self.shared.rank, self.workers(), buffers);
        let mut lanes = self.lanes()?;
        let outcome = tensor
            .map_err(Error::Invalid)
            .and_then(|mut tensor| lanes.run(&mut tensor));
        if let Err(Error::Invalid(_)) = outcome {
            lanes.owed.push(Call::REFUSED);
        }
        outcome
    }

    /// Counts a call that its caller has refused, so that later ones do not pair with the wrong ones.
    pub fn refuse(&mut self) {
        if let Ok(mut lanes) = self.lanes() {
            lanes.owed.push(Call::REFUSED);
        }
    }

    /// Starts `work` on the group's own thread, after all that was started before, and returns at
    /// once. A blocking call waits for all of it first, so collectives keep the program's order.
    ///
    /// ```
    /// # use aggswitch::{Config, Group, Op, Server};
    /// # let switch = Server::on_loopback()?;
    /// # let mut group = Group::join(&Config::new(switch.address(), "example", 0, 1))?;
    /// let gradients = group.start_allreduce(vec![0.5f32; 1000], Op::Sum);
    /// let counts = group.start(|group| {
    ///     let mut all = vec![0u64; group.workers()];
    ///     group.allgather(&[32], &mut all)?;
    ///     Ok(all)
    /// });
    /// // Compute here, while both run.
    /// assert_eq!((gradients.wait()?[0], counts.wait()?[0]), (0.5, 32));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn start<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut Group) -> Result<T, Error> + Send + 'static,
    ) -> Handle<T> {
        if let Err(error) = self.check_process() {
            return Handle::failed(error);
        }
        let (shared, wire) = (&self.shared, self.wire);
        let twin = || Self {
            background: None,
            shared: Arc::clone(shared),
            wire,
        };
        let background = self
            .background
            .get_or_insert_with(|| Background::spawn(twin()));
        background.start(move |group| {
            group.wire = wire;
            let outcome = work(group);
            // Work that `work` started belongs before the next in line.
            group.background = None;
            match &outcome {
                Ok(_) => {}
                Err(Error::Invalid(_)) => group.lanes()?.owed.push(Call::ABANDONED),
                Err(error) => _ = group.shared.fate.fail(error.clone()),
            }
            outcome
        })
    }

    /// [Starts](Self::start) an [`allreduce`](Self::allreduce), whose handle gives `data` back.
    pub fn start_allreduce<T: Element>(&mut self, mut data: Vec<T>, op: Op) -> Handle<Vec<T>> {
        self.start(move |group| group.allreduce(&mut data, op).map(|()| data))
    }

    /// Has later reductions of f32 travel as `wire` says. Every rank must choose the same.
    pub fn set_wire_format(&mut self, wire: WireFormat) {
        self.wire = wire;
    }

    /// Changes how long later collectives wait for a rank that is alive.
    pub fn set_timeout(&mut self, timeout: Duration) -> Result<(), Error> {
        self.lanes()?.timeout = timeout;
        Ok(())
    }

    /// What this rank has sent and dropped, once the work that it has started has ended.
    pub fn stats(&mut self) -> Result<Stats, Error> {
        Ok(self.lanes()?.stats())
    }

    /// A way to end the job from another thread.
    pub fn canceller(&self) -> Canceller {
        Canceller(Arc::clone(&self.shared.fate))
    }

    fn reduction<T: Element>(&self, collective: Collective, count: usize, op: Op) -> Call {
        let wire = if T::TYPE == DataType::F32 {
            self.wire
        } else {
            WireFormat::Exact
        };
        Call {
            op,
            wire,
            ..Call::new(collective, T::TYPE, count as u64)
        }
    }

    fn rooted(&mut self, call: Call, root: usize) -> Result<Call, Error> {
        let workers = self.workers();
        let invalid =
            |_| Error::Invalid(format!("root {root} is not a rank of a job of {workers}"));
        Ok(Call {
            root: root
                .try_into()
                .map_err(invalid)
                .inspect_err(|_| self.refuse())?,
            ..call
        })
    }

    fn check_process(&self) -> Result<(), Error> {
        match self.shared.generation == fork::generation() {
            true => Ok(()),
            false => Err(Error::Invalid(
                "a forked child cannot use its parent's group".into(),
            )),
        }
    }

    /// The lanes, once the work that was started has ended.
    fn lanes(&mut self) -> Result<MutexGuard<'_, Lanes>, Error> {
        self.check_process()?;
        while self
            .background
            .as_ref()
            .is_some_and(|work| !work.wait_until_idle(CHECK_EVERY))
        {
            if self
                .shared
                .interrupt
                .as_ref()
                .is_some_and(|interrupt| interrupt.0())
            {
                self.canceller().cancel();
            }
        }
        Ok(self
            .shared
            .lanes
            .lock()
            .unwrap_or_else(PoisonError::into_inner))
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        if self.check_process().is_err() {
            // A forked child has none of the threads, and must not leave in its parent's name.
            std::mem::forget((self.background.take(), Arc::clone(&self.shared)));
        }
    }
}

impl std::fmt::Debug for Group {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "Group(rank {} of {})", self.rank(), self.workers())
    }
}

fn apart<'a, T: Element>(input: &'a [T], output: &'a mut [T]) -> Buffers<'a> {
    Buffers::Apart(cast_slice(input), cast_slice_mut(output))
}

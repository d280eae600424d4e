//! One data thread: a port, a pipeline, and the loop between them. It shares nothing with the
//! others, and the control plane reaches it only by sending it closures.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, eventfd};
use tokio::sync::Notify;

use super::wrappers::Wrappers;
use crate::io::float::DefaultMode;
use crate::io::splice::Lendable;
use crate::io::waiter::Waiter;
use crate::protocol::collective::Tiers;
use crate::protocol::switch::native::{NativeJob, Path};
use crate::protocol::switch::{Switch, WorkerId};
use crate::protocol::wire::native::{Geometry, Key};
use crate::protocol::wire::{Rank, Transmit};
use crate::server::port::{Receiver, SwitchPort};

type Command = Box<dyn FnOnce(&mut Engine) + Send>;

/// What a data thread owns.
pub struct Engine {
    /// Its pipeline.
    pub switch: Switch,
    /// Its sockets.
    pub port: SwitchPort,
    /// The faults and captures between the two.
    pub wrappers: Wrappers,
    epoch: Instant,
    stopped: bool,
}

impl Engine {
    pub(super) fn new(switch: Switch, port: SwitchPort) -> Self {
        Self {
            wrappers: Wrappers::new(port.address()),
            switch,
            port,
            epoch: Instant::now(),
            stopped: false,
        }
    }

    /// The pipeline's clock.
    pub fn now(&self) -> Duration {
        self.epoch.elapsed()
    }

    /// Gets ready for a rank that has finished its handshake, or says what it did wrong.
    pub fn settle(&mut self, key: Key, rank: Rank, batches: bool) -> Result<(), String> {
        let Some(job) = self.switch.native_job(key) else {
            return Ok(());
        };
        job.set_batches(rank, batches);
        job.path(rank)
            .ok_or("was ready before it confirmed its address")?;
        (self.connect(key, rank)).map_err(|error| format!("got no socket from the switch: {error}"))
    }

    /// Gives a rank that has confirmed a UDP path a socket of its own for that path.
    fn connect(&mut self, key: Key, rank: Rank) -> io::Result<()> {
        let Some(job) = self.switch.native_job(key) else {
            return Ok(());
        };
        if let Some(Path::Socket(peer)) = job.path(rank) {
            self.port
                .connect(job.worker(rank).expect("it has a path"), peer)?;
            lend(&mut self.port, job, rank);
        }
        Ok(())
    }

    /// Starts a native job whose ranks are all ready, or says why it cannot.
    pub fn start_job(
        &mut self,
        key: Key,
        geometry: Geometry,
        hosts: Option<&(Vec<Rank>, Tiers)>,
    ) -> Result<(), String> {
        let Some(job) = self.switch.native_job(key) else {
            return Ok(());
        };
        if let Some((leaders, tiers)) = hosts {
            job.keep_leaders(leaders, *tiers);
        }
        job.start_in(geometry, |len| match Lendable::new(len) {
            Ok(pages) => Ok(Box::new(pages)),
            Err(error) => Err(error.to_string()),
        })?;
        (0..job.workers() as Rank).for_each(|rank| lend(&mut self.port, job, rank));
        Ok(())
    }

    /// Removes a native job, with its sockets.
    pub fn end_job(&mut self, key: Key) {
        let Some(job) = self.switch.native_job(key) else {
            return;
        };
        let id = job.id();
        for worker in (0..job.workers() as Rank).filter_map(|rank| job.worker(rank)) {
            self.port.disconnect(worker);
        }
        self.switch.remove_job(id);
    }

    fn run(mut self, commands: &mpsc::Receiver<Command>) -> io::Result<()> {
        let _mode = DefaultMode::enter();
        let mut receiver = Receiver::default();
        let (mut now, mut waiter, mut polling) = (self.now(), Waiter::default(), false);
        while !self.stopped {
            let held = self.wrappers.deadline().map(|due| due.saturating_sub(now));
            let ready = receiver.wait(
                &self.port,
                if polling { Some(Duration::ZERO) } else { held },
            )?;
            now = self.now();
            commands.try_iter().for_each(|command| command(&mut self));
            if self.wrappers.is_active() {
                self.turn_wrapped(now, &mut receiver, ready);
            } else {
                self.turn(now, &mut receiver, ready);
            }
            self.port.flush();
            while let Some((key, rank)) = self.switch.take_moved() {
                // With no socket of its own, it is served from the shared one.
                let _ = self.connect(key, rank);
            }
            if ready > 0 {
                waiter.progress();
            }
            polling = ready > 0 || waiter.linger(Instant::now());
        }
        Ok(())
    }

    /// Gives each ready socket a turn.
    fn turn(&mut self, now: Duration, receiver: &mut Receiver, ready: usize) {
        fn to(port: &mut SwitchPort) -> impl FnMut(Option<WorkerId>, Transmit<'_, '_>) {
            |to, transmit| port.send(to, transmit)
        }
        for index in 0..ready {
            receiver.receive(&mut self.port, index, |port, packet| {
                self.switch.receive(now, packet, &mut to(port));
            });
            self.switch.flush(now, &mut to(&mut self.port));
        }
    }

    fn turn_wrapped(&mut self, now: Duration, receiver: &mut Receiver, ready: usize) {
        for index in 0..ready {
            receiver.receive(&mut self.port, index, |port, packet| {
                self.wrappers.receive(now, packet, &mut self.switch, port);
            });
        }
        self.wrappers.flush(now, &mut self.switch, &mut self.port);
    }
}

fn lend(port: &mut SwitchPort, job: &NativeJob, rank: Rank) {
    if let Some((memory, size)) = job.shared_answers().filter(|_| job.batches(rank)) {
        port.lend(job.worker(rank).expect("it has a path"), memory, size);
    }
}

/// Tells the control plane that a data thread has ended, even by a panic.
struct Obituary(Arc<Notify>);

impl Drop for Obituary {
    fn drop(&mut self) {
        self.0.notify_one();
    }
}

/// The control plane's end of a data thread. Dropping it stops the thread.
pub struct EngineHandle {
    commands: mpsc::Sender<Command>,
    doorbell: OwnedFd,
    thread: Option<JoinHandle<()>>,
}

impl EngineHandle {
    /// Starts a thread that runs the engine which `open` makes there, around a doorbell, and
    /// notifies `ended` when it does.
    pub(super) fn spawn(
        name: String,
        ended: Arc<Notify>,
        open: impl FnOnce(BorrowedFd<'_>) -> io::Result<Engine> + Send + 'static,
    ) -> io::Result<(Self, std::net::SocketAddrV4, usize)> {
        let doorbell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let bell = doorbell.try_clone()?;
        let (commands, inbox) = mpsc::channel();
        let (report, opened) = mpsc::channel();
        let thread =
            std::thread::Builder::new()
                .name(name)
                .spawn(move || match open(bell.as_fd()) {
                    Ok(engine) => {
                        let _obituary = Obituary(ended);
                        let _ = report.send(Ok((engine.port.address(), engine.port.capacity())));
                        if let Err(error) = engine.run(&inbox) {
                            tracing::error!(%error, "a data thread stopped");
                        }
                    }
                    Err(error) => _ = report.send(Err(error)),
                })?;
        let handle = Self {
            commands,
            doorbell,
            thread: Some(thread),
        };
        let (address, capacity) = opened.recv().map_err(io::Error::other)??;
        Ok((handle, address, capacity))
    }

    /// Has the thread run `command`, after those sent before.
    pub fn send(&self, command: impl FnOnce(&mut Engine) + Send + 'static) {
        if self.commands.send(Box::new(command)).is_ok() {
            let _ = rustix::io::write(&self.doorbell, &1u64.to_ne_bytes());
        }
    }

    /// Sends `command` at once, and gives its result in time: `None` if the thread has stopped.
    pub fn ask<T: Send + 'static, F: FnOnce(&mut Engine) -> T + Send + 'static>(
        &self,
        command: F,
    ) -> impl Future<Output = Option<T>> + use<T, F> {
        let (reply, result) = tokio::sync::oneshot::channel();
        self.send(move |engine| _ = reply.send(command(engine)));
        async { result.await.ok() }
    }

    /// Whether the thread has stopped.
    pub fn has_stopped(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }
}

impl Drop for EngineHandle {
    fn drop(&mut self) {
        self.send(|engine| engine.stopped = true);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

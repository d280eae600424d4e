//! A worker's queue pairs and their memory, all made once, at the join.

use std::ffi::CStr;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use zerocopy::FromZeros;

use super::context::{Completions, Context, Region};
use super::queue_pair::QueuePair;
use super::{Peer, Source, Target, ffi};
use crate::protocol::wire::roce::Qpn;

/// How long a write waits for the device to finish an earlier one, before it counts as lost.
const SEND_PATIENCE: Duration = Duration::from_millis(200);
/// How often a queue pair that has failed is connected again.
const REVIVAL_INTERVAL: Duration = Duration::from_millis(200);

/// The sizes of an endpoint.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// How many queue pairs it has.
    pub queue_pairs: usize,
    /// The longest write, in bytes.
    pub message_size: usize,
    /// How many writes each queue pair may have with the device at once.
    pub sends: usize,
    /// How many receives each queue pair keeps posted. A write that finds none is dropped.
    pub receives: usize,
    /// The address by which the switch knows the landing area. It must be at the start of a page.
    pub landing_address: u64,
    /// The length of the landing area, into which the switch writes.
    pub landing_len: usize,
}

/// A write from the switch that has landed.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    /// The index of the queue pair that it came by.
    pub queue_pair: usize,
    /// Its immediate, as on the wire.
    pub immediate: [u8; 4],
    /// Its length. Where it landed is not told.
    pub len: usize,
}

struct Lane {
    queue_pair: QueuePair,
    /// Counts connections, to tell a completion from before the latest.
    epoch: u32,
    posted: usize,
    completed: usize,
    /// When it failed, or last failed to connect again.
    failed: Option<Instant>,
}

/// UC queue pairs that write with immediate, and take such writes into one landing area.
///
/// Like the network it may lose a write. A queue pair that fails, as rxe's do when their link goes
/// down, is connected again by a later write.
pub struct Endpoint {
    // Fields drop in order, and the queue pairs must go first.
    lanes: Vec<Lane>,
    sent: Completions,
    received: Completions,
    outbox: Region,
    landing: Region,
    context: Arc<Context>,
    shape: Shape,
    fault: Option<io::Error>,
}

impl Endpoint {
    /// Opens the device, registers the memory and makes the queue pairs.
    pub fn open(source: Source, shape: Shape) -> io::Result<Self> {
        let context = Context::open(source)?;
        let sends = shape.queue_pairs * shape.sends;
        let writable = ffi::ACCESS_LOCAL_WRITE | ffi::ACCESS_REMOTE_WRITE;
        let mut endpoint = Self {
            lanes: Vec::new(),
            sent: Completions::new(&context, sends)?,
            received: Completions::new(&context, shape.queue_pairs * shape.receives)?,
            outbox: Region::new(&context, 0, sends * shape.message_size, 0)?,
            landing: Region::new(&context, shape.landing_address, shape.landing_len, writable)?,
            context,
            shape,
            fault: None,
        };
        for _ in 0..shape.queue_pairs {
            let completions = [&endpoint.sent, &endpoint.received];
            let queue_pair = QueuePair::new(
                &endpoint.context,
                completions,
                [shape.sends, shape.receives],
            )?;
            endpoint.lanes.push(Lane {
                queue_pair,
                epoch: 0,
                posted: 0,
                completed: 0,
                failed: None,
            });
        }
        Ok(endpoint)
    }

    /// The largest payload that the link of `source` carries: 256 to 4,096 bytes.
    pub fn path_mtu(source: &Source) -> io::Result<usize> {
        Context::open(source.clone())?.path_mtu()
    }

    /// The key that lets the switch write to the landing area.
    pub fn rkey(&self) -> u32 {
        self.landing.keys().rkey
    }

    /// The number of the queue pair at `index`.
    pub fn qpn(&self, index: usize) -> Qpn {
        Qpn::wrapping(self.lanes[index].queue_pair.number())
    }

    /// Connects the queue pair at `index`, and posts its receives.
    pub fn connect(&mut self, index: usize, peer: Peer) -> io::Result<()> {
        let lane = &mut self.lanes[index];
        (lane.epoch, lane.posted, lane.completed) = (lane.epoch.wrapping_add(1), 0, 0);
        lane.queue_pair.connect(peer)?;
        for _ in 0..self.shape.receives {
            lane.queue_pair
                .post_receive(request_id(index, lane.epoch))?;
        }
        lane.failed = None;
        Ok(())
    }

    /// Writes `parts`, end to end, by the queue pair at `index`.
    pub fn write<'a>(
        &mut self,
        index: usize,
        target: Target,
        parts: impl IntoIterator<Item = &'a [u8]>,
    ) -> io::Result<()> {
        if !self.await_room(index)? || !self.revive(index) {
            return Ok(());
        }
        let lane = &mut self.lanes[index];
        let buffer = index * self.shape.sends + lane.posted % self.shape.sends;
        let (start, mut len) = (buffer * self.shape.message_size, 0);
        for part in parts {
            assert!(len + part.len() <= self.shape.message_size);
            self.outbox.write(start + len, part);
            len += part.len();
        }
        let from = ffi::Gather {
            addr: self.outbox.address + start as u64,
            length: len as u32,
            lkey: self.outbox.keys().lkey,
        };
        lane.posted += 1;
        lane.queue_pair
            .post_write(request_id(index, lane.epoch), from, target)
    }

    /// Adds the writes that have landed to `arrivals`, without waiting.
    pub fn poll(&mut self, arrivals: &mut Vec<Arrival>) -> io::Result<()> {
        let mut buffer = [ffi::Completion::new_zeroed(); 64];
        for completion in self.received.poll(&mut buffer)? {
            if let Some(index) = self.judge(completion) {
                self.lanes[index]
                    .queue_pair
                    .post_receive(completion.wr_id)?;
                arrivals.push(Arrival {
                    queue_pair: index,
                    immediate: completion.imm_data,
                    len: completion.byte_len as usize,
                });
            }
        }
        Ok(())
    }

    /// Gives a descriptor that becomes readable when a write lands, or `None` if there are `arrivals`.
    pub fn prepare_to_wait(
        &mut self,
        arrivals: &mut Vec<Arrival>,
    ) -> io::Result<Option<BorrowedFd<'_>>> {
        self.received.arm()?;
        // What completed just before the arming raises no event.
        self.poll(arrivals)?;
        Ok(arrivals.is_empty().then(|| self.received.descriptor()))
    }

    /// The last reason for which a queue pair failed, or could not be connected again.
    pub fn fault(&self) -> Option<&io::Error> {
        self.fault.as_ref()
    }

    /// Copies from the landing area, at `offset` from its start. The switch may write there at any time.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) {
        self.landing.read(offset, bytes);
    }

    /// Whether the queue pair has a free buffer, or has failed, by the end of a short wait.
    fn await_room(&mut self, index: usize) -> io::Result<bool> {
        let sends = self.shape.sends;
        let is_full = |lane: &Lane| lane.posted - lane.completed == sends && lane.failed.is_none();
        let mut deadline = None;
        while is_full(&self.lanes[index]) {
            if self.reap()? > 0 {
                continue;
            }
            let deadline = *deadline.get_or_insert_with(|| Instant::now() + SEND_PATIENCE);
            if Instant::now() >= deadline {
                return Ok(false);
            }
            self.sent.arm()?;
            if self.reap()? == 0 {
                let patience = deadline.saturating_duration_since(Instant::now());
                crate::io::wait([self.sent.descriptor()].into_iter(), patience)?;
            }
        }
        Ok(true)
    }

    /// Frees the buffers of writes that have left, and counts their completions.
    fn reap(&mut self) -> io::Result<usize> {
        let mut buffer = [ffi::Completion::new_zeroed(); 64];
        let completions = self.sent.poll(&mut buffer)?;
        for completion in completions {
            if let Some(index) = self.judge(completion) {
                self.lanes[index].completed += 1;
            }
        }
        Ok(completions.len())
    }

    /// Gives the queue pair of a good completion, and notes a bad one.
    fn judge(&mut self, completion: &ffi::Completion) -> Option<usize> {
        let index = completion.wr_id as u32 as usize;
        let lane = self.lanes.get_mut(index)?;
        if completion.wr_id != request_id(index, lane.epoch) || lane.failed.is_some() {
            return None;
        }
        if completion.status == ffi::WC_SUCCESS {
            return Some(index);
        }
        lane.failed = Some(Instant::now());
        // SAFETY: the call gives a static C string for any status.
        let status =
            unsafe { CStr::from_ptr((self.context.library.wc_status_str)(completion.status)) };
        let fault = io::Error::other(format!(
            "ibv_poll_cq on {}: queue pair {} failed with {status:?}; check that its link is up",
            self.context.source.device,
            Qpn::wrapping(lane.queue_pair.number()),
        ));
        self.fault = Some(fault);
        None
    }

    /// Whether the queue pair works, after connecting it again if that is due.
    fn revive(&mut self, index: usize) -> bool {
        let lane = &mut self.lanes[index];
        let (Some(failed), Some(peer)) = (lane.failed, lane.queue_pair.peer) else {
            return true;
        };
        if failed.elapsed() < REVIVAL_INTERVAL {
            return false;
        }
        lane.failed = Some(Instant::now());
        // Completions left from before would crowd out those of the new connection.
        self.drain();
        let outcome = self.connect(index, peer);
        outcome.map_err(|error| self.fault = Some(error)).is_ok()
    }

    /// Empties both completion queues. Writes that had landed are lost.
    fn drain(&mut self) {
        let mut lost = Vec::new();
        while self.reap().is_ok_and(|count| count > 0) {}
        for _ in 0..(self.lanes.len() * self.shape.receives).div_ceil(64) {
            let _ = self.poll(&mut lost);
        }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // Once in RESET a queue pair touches no memory and completes nothing more.
        for lane in &mut self.lanes {
            let _ = lane.queue_pair.reset();
            lane.failed = Some(Instant::now());
        }
        self.drain();
    }
}

fn request_id(index: usize, epoch: u32) -> u64 {
    u64::from(epoch) << 32 | index as u64
}

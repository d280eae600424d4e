//! A native job over UDP, as a model. RoCE carries the same messages to the same slots.

use std::net::SocketAddrV4;
use std::time::Duration;

use super::search::{Model, Outcome, Packet, WRONG_SUM};
use super::{Job, drive, host};
use crate::protocol::collective::{Call, Collective};
use crate::protocol::reduce::DataType;
use crate::protocol::state::bytes_of;
use crate::protocol::switch::native::Path;
use crate::protocol::switch::{Settings, Switch};
use crate::protocol::wire::native::{Geometry, Key, MIN_MESSAGE};
use crate::protocol::wire::{self, Hashed, Rank};
use crate::protocol::worker::{Buffers, Identity, Tensor, Worker};

const KEY: Key = Key(7);

#[derive(Debug)]
pub struct Native {
    pub job: Job,
    pub window: usize,
    pub slots: usize,
}

impl Native {
    fn geometry(&self) -> Geometry {
        Geometry {
            message_size: MIN_MESSAGE,
            window: self.window,
            slots: self.slots,
        }
    }
}

fn socket(rank: usize) -> SocketAddrV4 {
    SocketAddrV4::new(host(rank + 1).ip, 4000)
}

impl Model for Native {
    fn workers(&self) -> usize {
        self.job.workers
    }

    fn switch(&self, inputs: &[&Packet]) -> Outcome {
        let mut switch = Switch::new(Settings::new(host(254)));
        let job = switch.add_native_job(1, KEY, self.job.workers, 0);
        for rank in 0..self.job.workers {
            job.register(rank as Rank, None);
            job.bind(rank as Rank, Path::Socket(socket(rank).into()));
        }
        job.start(self.geometry()).unwrap();
        let datagrams = inputs
            .iter()
            .map(|(rank, bytes)| wire::Packet::datagram(socket(*rank), bytes));
        drive(switch, datagrams)
    }

    fn worker(&self, rank: usize, inputs: &[Option<&Packet>]) -> Outcome {
        let Job {
            workers,
            tensors,
            retries,
            ..
        } = self.job;
        let identity = Identity {
            key: KEY,
            rank: rank as Rank,
            workers,
            pass: None,
        };
        let mut worker = Worker::new(identity, self.geometry(), None);
        let (mut inputs, mut now, mut outcome) =
            (inputs.iter(), Duration::ZERO, Outcome::default());
        let len = self.geometry().body_size() / 4;
        for index in 0..tensors {
            let mut values = self.job.input(rank, index, len);
            let call = Call::new(Collective::Allreduce, DataType::I32, values.len() as u64);
            let buffers = Buffers::InPlace(bytemuck::cast_slice_mut(&mut values));
            let mut tensor = Tensor::new(call, identity.rank, workers, buffers).unwrap();
            worker.begin(now, 0, &call, 0..call.extent(workers));
            while !worker.is_done() {
                worker.transmit(now, &mut tensor, |messages| {
                    let packets = messages
                        .iter()
                        .map(|message| (rank, message.parts().concat()));
                    outcome.sent.extend(packets);
                });
                let Some(input) = inputs.next() else {
                    outcome.state = bytes_of(&(now, index, &worker, &tensor));
                    outcome.is_past_bound = worker.stats().probes > retries;
                    return outcome;
                };
                outcome.sent.clear();
                match input {
                    None => now = now.max(worker.deadline().expect("it waits for something")),
                    Some((_, bytes)) => {
                        if let Err(error) = worker.receive(now, Hashed::new(bytes), &mut tensor) {
                            outcome.error = Some(error.to_string());
                            return outcome;
                        }
                    }
                }
            }
            if values != self.job.sum(index, len) {
                outcome.error = Some(WRONG_SUM.into());
                return outcome;
            }
        }
        Outcome {
            is_done: true,
            ..outcome
        }
    }
}

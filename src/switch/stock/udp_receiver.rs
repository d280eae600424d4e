//! The UDP receiver: with no PSN to go by, it knows a late copy by its job number and id.

use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::wire::switchml::UdpHeader;

/// The job number is 8 bits and wraps, so an old one proves nothing.
const MEMORY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
struct Latest {
    job_number: u8,
    packet_id: u32,
    at: Duration,
}

/// One worker's latest new contribution to each slot.
#[derive(Clone, Debug, Default)]
pub(super) struct UdpReceiver(FxHashMap<usize, Latest>);

impl UdpReceiver {
    pub fn is_late_copy(&self, now: Duration, header: &UdpHeader) -> bool {
        #[cfg(test)]
        if crate::model::is_unguarded() {
            return false;
        }
        let Some(latest) = self.0.get(&header.pool_index().slot()) else {
            return false;
        };
        let jobs_ahead = header.job_number.wrapping_sub(latest.job_number) as i8;
        now.saturating_sub(latest.at) < MEMORY
            && (jobs_ahead, header.packet_id.get()) < (0, latest.packet_id)
    }

    pub fn contributed(&mut self, now: Duration, header: &UdpHeader) {
        let latest = Latest {
            job_number: header.job_number,
            packet_id: header.packet_id.get(),
            at: now,
        };
        self.0.insert(header.pool_index().slot(), latest);
    }
}

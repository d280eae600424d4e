//! When a forming job can start, and with which hosts.

use super::Control;
use super::registry::{Job, Member};
use crate::io::control::proto::switch_event::Event as Reply;
use crate::io::control::proto::{Registered, Start};
use crate::protocol::host::Layout;
use crate::protocol::switch::JobId;
use crate::protocol::wire::Rank;

/// Each rank's leader, once all have registered and each leader that has to is ready.
fn leaders(job: &mut Job) -> Option<Vec<Rank>> {
    let is_leader = |rank: usize, member: &Member| member.leader == Some(rank as Rank);
    let leading = job.members.iter().enumerate();
    let leading =
        leading.filter(|(rank, member)| member.as_ref().is_some_and(|m| is_leader(*rank, m)));
    // A job on one host has no use for the data path, so a leader waits to hear of a second.
    let has_hosts = leading.count() > 1;
    let mut leaders = Some(Vec::new());
    for (rank, member) in job.members.iter_mut().enumerate() {
        let Some(member) = member.as_mut().filter(|member| member.leader.is_some()) else {
            leaders = None;
            continue;
        };
        let needs_path = is_leader(rank, member) && (has_hosts || !member.shares);
        if needs_path && !std::mem::replace(&mut member.has_path, true) {
            member.tell(Reply::Registered(Registered {}));
        }
        leaders = leaders.filter(|_| !needs_path || member.ready.is_some());
        leaders
            .iter_mut()
            .for_each(|leaders| leaders.extend(member.leader));
    }
    leaders
}

impl Control {
    /// Takes a job as far as its ranks have come, or says what one of them has done wrong.
    pub(super) async fn advance(&self, id: JobId) -> Result<(), String> {
        let (mut start, mut started) = (Start::default(), None);
        {
            let mut registry = self.registry();
            let reserved = registry.reserved(id);
            let Some(job) = registry.job(id).filter(|job| !job.started) else {
                return Ok(());
            };
            let Some(leaders) = leaders(job) else {
                return Ok(());
            };
            if leaders
                .iter()
                .any(|&leader| leaders.get(usize::from(leader)) != Some(&leader))
            {
                return Err(
                    "completed a job in which a rank follows one that does not lead".into(),
                );
            }
            let (layout, workers) = (Layout::new(&leaders), leaders.len());
            let ready = Vec::from_iter(
                job.members
                    .iter()
                    .flatten()
                    .filter_map(|member| member.ready),
            );
            let (key, hosts) = (job.key, layout.hosts().len());
            job.started = true;
            job.hosts = (hosts < workers || ready.is_empty()).then_some(hosts);
            start.leaders.extend(
                job.hosts
                    .iter()
                    .flat_map(|_| &leaders)
                    .map(|&rank| u32::from(rank)),
            );
            let (mut memory, tiered) = (0, job.hosts.is_some());
            if !ready.is_empty() {
                let geometry;
                (geometry, memory) = self.grant(&ready, reserved);
                start.message_size = geometry.message_size as u32;
                (start.window, start.slots) = (geometry.window as u32, geometry.slots as u32);
                let order = layout
                    .hosts()
                    .iter()
                    .map(|ranks| leaders[usize::from(ranks[0])]);
                let hosts = tiered.then(|| (order.collect(), layout.tiers()));
                started = Some(self.data.start_job(key, geometry, hosts));
            }
            let (message_size, window) = (start.message_size, start.window);
            tracing::info!(id, name = ?job.name, workers, hosts, message_size, window, "job started");
            registry.trim(id, memory);
        }
        if let Some(started) = started {
            (started.await)
                .map_err(|why| format!("found that the switch cannot start the job: {why}"))?;
        }
        if let Some(job) = self.registry().job(id) {
            job.tell(&Reply::Start(start));
        }
        Ok(())
    }
}

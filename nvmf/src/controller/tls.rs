//! Which connections must use TLS, and what a handshake entitles one to.

use alloc::vec::Vec;

use super::refusal::Refusal;
use super::{Queue, QueueId, Target};
use crate::auth::{Identity, TlsProof};
use crate::wire::DISCOVERY_NQN;

impl Target {
    /// Each TLS key that a client's `identity` may stand for, with what its use would prove.
    pub fn tls_keys(&self, identity: &[u8]) -> Vec<(Vec<u8>, TlsProof)> {
        let Some(identity) = Identity::parse(identity) else {
            return Vec::new();
        };
        let keys = self.catalog.tls_keys(identity.host).iter();
        keys.flat_map(|key| identity.tls_keys(key)).collect()
    }

    /// Says that a connection that has just been admitted uses TLS.
    pub fn secure(&mut self, id: QueueId, proof: TlsProof) {
        self.queue(id).tls = Some(proof.into());
    }

    /// Whether the connection may carry this host's traffic with this subsystem. Any host may use
    /// plain discovery, since that is how it learns which ports need TLS.
    pub(super) fn check_tls(&self, queue: &Queue, host: &str, nqn: &str) -> Result<(), Refusal> {
        let keys = self.catalog.tls_keys(host);
        let port = self.catalog.port_of(&queue.plan);
        match &queue.tls {
            Some(it) if it.host != host || it.subsystem != nqn => Err(Refusal::OtherIdentity),
            Some(it) if !keys.contains(&it.key) => Err(Refusal::RemovedKey),
            None if port.is_some_and(|it| it.tls) => Err(Refusal::PortNeedsTls),
            None if !keys.is_empty() && nqn != DISCOVERY_NQN => Err(Refusal::HostNeedsTls),
            _ => Ok(()),
        }
    }

    /// Closes the connections that the catalog no longer allows, for lack of TLS or of their key.
    pub(super) fn enforce_tls(&mut self) {
        let refusals = self.queues.iter().filter_map(|(&id, queue)| {
            let key = queue.member.filter(|_| !queue.closing)?.controller;
            let served = key.subsystem.map(|it| &self.subsystems[&it]);
            let nqn = served.map_or(DISCOVERY_NQN, |it| &it.offer.nqn);
            let host = &self.controllers[&key].host.nqn;
            Some((id, key, self.check_tls(queue, host, nqn).err()?))
        });
        for (id, key, refusal) in Vec::from_iter(refusals) {
            if self.queues.get(&id).is_some_and(|it| !it.closing) {
                let controller = &self.controllers[&key];
                let line = format_args!("{controller}: closing a connection: {refusal}");
                self.journal.write(self.now, log::Level::Info, line);
                self.close_queue(id);
            }
        }
    }
}

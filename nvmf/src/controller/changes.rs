//! A new catalog, while hosts are connected.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::vec::Vec;
use core::mem;

use log::Level;

use super::events::Topic;
use super::state::Controller;
use super::views::common_view;
use super::{QueueId, Served, Target};
use crate::{Catalog, Namespace, Subsystem};

/// What Identify Namespace tells of it, apart from what ANA notices cover.
fn appearance(it: &Namespace) -> impl PartialEq + use<> {
    let flags = (it.read_only, it.deallocates_to_zero, it.shared);
    (it.identity(), it.blocks, it.block_shift, flags)
}

fn has_departed(namespace: &Namespace, view: &[Namespace]) -> bool {
    Namespace::find(view, namespace.id).is_none_or(|it| it.identity() != namespace.identity())
}

impl Target {
    /// Serves `catalog` from now on. Hosts that lose their access are disconnected, and the others
    /// hear of what has changed for them.
    pub fn replace_catalog(&mut self, mut catalog: Catalog) {
        catalog.sort_hosts();
        let old = mem::replace(&mut self.catalog, catalog);
        self.ledger.follow(&self.catalog);
        self.hosts.capacity = self.room_for_hosts();
        let offers = self.catalog.subsystems.clone();
        let by_nqn: BTreeMap<_, _> = offers.iter().map(|it| (&*it.nqn, it)).collect();
        self.disconnect_outsiders(&by_nqn);
        self.enforce_tls();
        (self.subsystems).retain(|_, served| by_nqn.contains_key(&*served.offer.nqn));
        (self.subsystem_keys).retain(|nqn, _| by_nqn.contains_key(&**nqn));
        for offer in offers {
            match self.subsystem_named(&offer.nqn) {
                Some(subsystem) => self.change_subsystem(subsystem, offer),
                None => self.add_subsystem(offer),
            }
        }
        self.place_reservations();
        self.announce_discovery_changes(&old);
    }

    pub(super) fn subsystem_named(&self, nqn: &str) -> Option<usize> {
        self.subsystem_keys.get(nqn).copied()
    }

    fn add_subsystem(&mut self, offer: Subsystem) {
        self.last_subsystem_key += 1;
        (self.subsystem_keys).insert(offer.nqn.clone(), self.last_subsystem_key);
        let served = Served {
            view: common_view(&offer),
            offer,
            ana_changes: Default::default(),
            flushes: Default::default(),
        };
        self.subsystems.insert(self.last_subsystem_key, served);
    }

    fn disconnect_outsiders(&mut self, offers: &BTreeMap<&str, &Subsystem>) {
        for key in self.controllers_where(|it| it.subsystem.is_some()) {
            let controller = &self.controllers[&key];
            let served = key.subsystem.map(|it| &self.subsystems[&it]);
            let offer = served.and_then(|it| offers.get(&*it.offer.nqn)).copied();
            let queues = (controller.admin_queue.iter()).chain(controller.io_queues.values());
            let reason_for = |&id| Some((id, self.reason_to_close(id, controller, offer)?));
            let closing: Vec<_> = queues.filter_map(reason_for).collect();
            if let Some(&(id, reason)) = closing.first() {
                let which = match controller.admin_queue == Some(id) {
                    true => "its connections",
                    false => "the I/O queues concerned",
                };
                let line = format_args!("{controller}: {reason}; closing {which}");
                self.journal.write(self.now, Level::Info, line);
            }
            if self.catalog.chap_host(&controller.host.nqn).is_none() {
                self.controller(key).must_authenticate = false;
            }
            closing.into_iter().for_each(|(id, _)| self.close_queue(id));
        }
    }

    fn reason_to_close(
        &self,
        id: QueueId,
        controller: &Controller,
        offer: Option<&Subsystem>,
    ) -> Option<&'static str> {
        let queue = Some(&self.queues[&id]).filter(|it| !it.closing)?;
        let has_key = self.catalog.chap_host(&controller.host.nqn).is_some();
        // A port that is removed keeps its connections, so that hosts can be moved at leisure.
        let port = self.catalog.port_of(&queue.plan);
        Some(match offer {
            None => "its subsystem has been removed",
            Some(it) if !it.admits(&controller.host.nqn) => "it is no longer allowed",
            Some(it) if port.is_some_and(|port| !port.serves(&it.nqn)) => {
                "its port no longer serves its subsystem"
            }
            // Another appliance may be about to give the id out.
            Some(it) if !it.controller_ids.contains(&controller.id) => {
                "its id is no longer within controller_ids"
            }
            _ if has_key && !controller.must_authenticate => "it has a new key",
            _ if self.has_lost_its_key(id, controller) => "the key that it used has been removed",
            _ if !has_key && controller.must_authenticate && !queue.is_trusted => {
                "it was told to authenticate, and no longer can"
            }
            _ => return None,
        })
    }

    fn change_subsystem(&mut self, subsystem: usize, offer: Subsystem) {
        let served = self.served(subsystem);
        let has_ana_news = served.ana_changes.count(&served.offer, &offer);
        let new = common_view(&offer);
        let old = mem::replace(&mut served.view, new.clone());
        served.offer = offer;
        let is_kept = |id| Namespace::find(&old, id).is_some_and(|it| !has_departed(it, &new));
        let look = |view, id| Namespace::find(view, id).map(appearance);
        let ids = old.iter().chain(&*new).map(|namespace| namespace.id);
        let changed: BTreeSet<u32> = ids.filter(|&id| look(&old, id) != look(&new, id)).collect();

        for key in self.controllers_in(Some(subsystem), |it| it.is_trusted) {
            let controller = self.controller(key);
            // A host that asks for no notices would never come for the successor.
            if Topic::Namespaces.is_enabled(controller.features.notices) {
                for namespace in controller.view.iter().filter(|it| has_departed(it, &new)) {
                    controller.news.record_departure(namespace);
                }
            }
            controller.notifications.retain_masks(is_kept);
            (changed.iter()).for_each(|&id| controller.news.record_change(id));
            self.refresh_view(key);
            if has_ana_news {
                self.announce(key, Topic::Ana);
            }
            if !changed.is_empty() {
                self.announce(key, Topic::Namespaces);
            }
        }
    }
}

//! Each controller's view of the namespaces, which its I/O queues check every command against.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::slice;

use super::state::{Controller, ControllerKey};
use super::{Action, QueueId, Served, Target};
use crate::reservation::Ledger;
use crate::wire::Status;
use crate::wire::codes::ALL_NAMESPACES;
use crate::{Access, AnaState, Binding, Namespace, Subsystem};

/// The view of a host that no reservation keeps out.
pub(super) fn common_view(subsystem: &Subsystem) -> Arc<[Namespace]> {
    let seen = |namespace: &Namespace| Namespace {
        access: match subsystem.ana_state(namespace.ana_group) {
            AnaState::Inaccessible => Access::Inaccessible,
            AnaState::Optimized | AnaState::NonOptimized => Access::Full,
        },
        shared: subsystem.shared,
        ..*namespace
    };
    subsystem.namespaces.iter().map(seen).collect()
}

impl Served {
    fn view_of(&self, controller: &Controller, ledger: &Ledger) -> Arc<[Namespace]> {
        let host = controller.host.identity();
        let shown = self.view.iter().filter(|it| !controller.news.withholds(it));
        let view = shown.map(|namespace| Namespace {
            access: ledger.access(namespace, &host),
            ..*namespace
        });
        // Most controllers share one copy.
        if view.clone().eq(self.view.iter().copied()) {
            self.view.clone()
        } else {
            view.collect()
        }
    }
}

impl Controller {
    pub fn namespace(&self, id: u32) -> Result<&Namespace, Status> {
        Namespace::find(&self.view, id).ok_or(Status::INVALID_NAMESPACE)
    }

    pub fn one_or_all(&self, id: u32) -> Result<&[Namespace], Status> {
        match id {
            ALL_NAMESPACES => Ok(&self.view),
            _ => self.namespace(id).map(slice::from_ref),
        }
    }
}

impl Target {
    /// Brings a controller's view up to date, on its queues too.
    pub(super) fn refresh_view(&mut self, key: ControllerKey) {
        let Some(subsystem) = key.subsystem else {
            return;
        };
        let view = self.subsystems[&subsystem].view_of(&self.controllers[&key], &self.ledger);
        let controller = self.controller(key);
        let differs = controller.view != view;
        controller.view = view;
        if differs {
            self.rebind_io_queues(key);
        }
    }

    /// The same for all of a subsystem's controllers, when only the reservations of `changed` differ.
    pub(super) fn refresh_access(&mut self, subsystem: usize, changed: &[Namespace]) {
        // Controllers that shared a view and fare alike share the next. The old one is kept here,
        // so that no other takes its address.
        let mut successors = BTreeMap::new();
        for key in self.controllers_in(Some(subsystem), |it| it.is_trusted) {
            let controller = &self.controllers[&key];
            let host = controller.host.identity();
            let differences = changed.iter().filter_map(|namespace| {
                let access = self.ledger.access(namespace, &host);
                let old = controller.namespace(namespace.id).ok()?.access;
                (old != access).then_some((namespace.id, access))
            });
            let differences = Vec::from_iter(differences);
            if differences.is_empty() {
                continue;
            }
            let entry = successors.entry((controller.view.as_ptr(), differences));
            let (_, view) = entry.or_insert_with(|| {
                let view = self.subsystems[&subsystem].view_of(controller, &self.ledger);
                (controller.view.clone(), view)
            });
            self.controller(key).view = view.clone();
            self.rebind_io_queues(key);
        }
    }

    pub(super) fn rebind_io_queues(&mut self, key: ControllerKey) {
        for id in self.controller(key).io_queues.clone().into_values() {
            self.bind(id);
        }
    }

    /// Tells the owner of a connected queue its current settings.
    pub(super) fn bind(&mut self, id: QueueId) {
        let queue = &self.queues[&id];
        let Some(member) = queue.member else { return };
        let controller = &self.controllers[&member.controller];
        let does_io = queue.plan.queue_id != 0 && queue.is_trusted;
        let binding = Binding {
            namespaces: does_io.then(|| controller.view.clone()),
            host: if queue.is_trusted {
                controller.host_index
            } else {
                Binding::STRANGER
            },
            host_name: controller.host_name,
            entries: member.entries,
            flow_control: member.flow_control,
            write_cache: controller.has_write_cache && controller.features.write_cache,
            retry_delay: controller.features.retry_delay,
        };
        self.actions.push_back(Action::Bind(id, binding));
    }
}

//! The changes that an operator may not mean, and that therefore need `--force`.
//!
//! To add one, write a function like those below, and list it in [`Proposal::refusal`].

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use super::reservations::Losses;
use super::{Refusal, RefusalKind};
use crate::bdev::Work;
use crate::config::{Backing, Config, Host, Namespace, Partition, Port, Size, Subsystem};
use crate::gather::gather;

/// A change that is asked for, with all that it takes to judge it.
pub(super) struct Proposal<'a> {
    pub old: &'a Config,
    pub new: &'a Config,
    pub reservations: &'a Losses,
    pub work: &'a Work,
    /// Whether a subsystem's namespace keeps its blocks, if it is served both before and after.
    pub keeps_storage: &'a dyn Fn(&str, u32) -> Option<bool>,
}

impl Proposal<'_> {
    /// Names every kind of loss, since `--force` allows them all at once.
    pub fn refusal(&self) -> Option<Refusal> {
        let reasons = [
            self.removes_subsystem(),
            self.removes_drive(),
            self.replaces_drive(),
            self.overwrites_drives(),
            self.unlists_drive(),
            self.loses_ram(),
            self.drops_reservations(),
            self.abandons_state_drive(),
            self.drops_key(),
            self.drops_tls(),
            self.opens_port(),
            self.ends_management(),
            self.forgets_card(),
        ];
        let reasons: Vec<String> = reasons.into_iter().flatten().collect();
        (!reasons.is_empty()).then(|| Refusal {
            kind: RefusalKind::NeedsForce,
            cause: reasons.join("; "),
            cure: "check that the file is whole and right, and if so apply with --force".into(),
        })
    }

    fn removes_subsystem(&self) -> Option<String> {
        let gone = self.subsystems().filter(|(_, new)| new.is_none());
        first(gone.map(|(old, _)| format!("subsystem {} would be removed", old.nqn)))
    }

    fn removes_drive(&self) -> Option<String> {
        self.of_namespaces(|_, old, new| {
            (old.ram_size().is_none() && new.is_none())
                .then(|| format!("is on {old}, and would be removed"))
        })
    }

    /// A partition has two names, and a name may have come to mean other blocks.
    fn replaces_drive(&self) -> Option<String> {
        self.of_namespaces(|(nqn, id), old, new| {
            let new = new.filter(|_| old.ram_size().is_none())?;
            let is_kept = (self.keeps_storage)(nqn, id).unwrap_or_else(|| is_named_alike(old, new));
            (!is_kept).then(|| {
                format!(
                    "is on {old}, and would get other storage, \
                     to which its hosts would go on writing"
                )
            })
        })
    }

    /// It names every one, since each may be another mistake.
    fn overwrites_drives(&self) -> Option<String> {
        let drives = self.work.overwritten();
        let each = drives.map(|it| format!("{it}, and would be ERASED to join its volume group"));
        each.reduce(|all, next| format!("{all}; {next}"))
    }

    fn unlists_drive(&self) -> Option<String> {
        let groups = self.old.volume_groups.iter();
        let kept = groups.filter_map(|old| Some((old, self.new.volume_group(&old.name)?)));
        first(kept.flat_map(|(old, new)| {
            old.drives.difference(&new.drives).map(|serial| {
                format!(
                    "drive {serial:?} would no longer be listed for volume group {}, \
                     which cannot be changed without it until `vgreduce` in Linux takes it out",
                    old.name
                )
            })
        }))
    }

    fn loses_ram(&self) -> Option<String> {
        self.of_namespaces(|_, old, new| {
            let &Backing::Ram { size, block_size } = old else {
                return None;
            };
            match new {
                Some(&Backing::Ram {
                    size: new_size,
                    block_size: new_block_size,
                }) if new_block_size == block_size => (new_size < size)
                    .then(|| format!("is in RAM, and would lose its data past {}", Size(new_size))),
                _ => Some("is in RAM, and its data would be lost".into()),
            }
        })
    }

    fn drops_reservations(&self) -> Option<String> {
        first(self.reservations.reasons.iter().cloned())
    }

    fn abandons_state_drive(&self) -> Option<String> {
        let serial = &self.old.state.as_ref()?.drive;
        (self.reservations.are_unread && self.new.state != self.old.state).then(|| {
            format!(
                "the state drive {serial:?} cannot be read, and any reservations on it would be \
                 given up, so that a fenced host could write again"
            )
        })
    }

    fn drops_key(&self) -> Option<String> {
        let subsystems = self.new.subsystems.iter();
        let is_open = subsystems.clone().any(|it| it.allow_any_host);
        let listed: BTreeSet<_> = gather(subsystems.flat_map(|it| &it.allowed_hosts));
        let keyed: BTreeSet<_> = gather(self.new.hosts.iter().map(|it| &it.nqn));
        let hosts = self.old.hosts.iter().map(|it| &it.nqn);
        let exposed = hosts.filter(|nqn| !keyed.contains(nqn) && (is_open || listed.contains(nqn)));
        first(exposed.map(|nqn| {
            format!("host {nqn} would lose its key, so anyone could connect under its name")
        }))
    }

    fn drops_tls(&self) -> Option<String> {
        let hosts = self.old.hosts.iter().filter(|it| !it.tls_key.is_empty());
        let had_key: BTreeSet<_> = gather(hosts.map(|it| &it.nqn));
        let exposed =
            (self.new.hosts.iter()).filter(|it| it.tls_key.is_empty() && had_key.contains(&it.nqn));
        first(exposed.map(|Host { nqn, .. }| {
            format!("host {nqn} would lose its tls_key, so its data could travel in the clear")
        }))
    }

    fn opens_port(&self) -> Option<String> {
        let had_tls = |new: &&Port| {
            let mut old = self.old.ports.iter();
            old.any(|it| it.tls.0 && (it.transport, it.service) == (new.transport, new.service))
        };
        let opened = self.new.ports.iter().filter(|it| !it.tls.0).filter(had_tls);
        first(opened.map(|Port { service, .. }| {
            format!("port {service} would lose its TLS, so hosts without a key could use it")
        }))
    }

    fn ends_management(&self) -> Option<String> {
        (self.old.management.is_some() && self.new.management.is_none())
            .then(|| "the file has no [management], so no further change could be applied".into())
    }

    fn forgets_card(&self) -> Option<String> {
        (self.old.network.mac.is_some() && self.new.network.mac.is_none()).then(|| {
            "without network.mac, the next boot takes the first card, which may be another".into()
        })
    }

    /// Each subsystem of the old configuration, with its successor.
    fn subsystems(&self) -> impl Iterator<Item = (&Subsystem, Option<&Subsystem>)> {
        let new = self.new.subsystems.iter();
        let new: BTreeMap<_, _> = gather(new.map(|it| (&it.nqn, it)));
        (self.old.subsystems.iter()).map(move |old| (old, new.get(&old.nqn).copied()))
    }

    /// Asks `loss` what each old namespace loses, given its storage before and after.
    fn of_namespaces(
        &self,
        loss: impl Fn((&str, u32), &Backing, Option<&Backing>) -> Option<String> + Copy,
    ) -> Option<String> {
        first(self.subsystems().flat_map(|(old, new)| {
            let successors = new.map_or(&[][..], |it| &it.namespaces);
            let namespaces = old.namespaces.iter();
            namespaces.filter_map(move |Namespace { id, backing, .. }| {
                let place = successors.binary_search_by_key(id, |it| it.id).ok();
                let successor = place.map(|place| &successors[place].backing);
                let loss = loss((&old.nqn, *id), backing, successor)?;
                Some(format!("namespace {id} of {} {loss}", old.nqn))
            })
        }))
    }
}

/// Whether both are the same, once a drive's default namespace is filled in.
fn is_named_alike(one: &Backing, other: &Backing) -> bool {
    let partition = |backing: &Backing| -> Option<Partition> {
        match backing {
            &Backing::Partition { partition, .. } => Some(partition),
            _ => None,
        }
    };
    one == other
        || one.disk().is_some() && (one.disk(), partition(one)) == (other.disk(), partition(other))
}

/// Spells out the first loss of a kind, and counts the rest.
fn first(mut losses: impl Iterator<Item = String>) -> Option<String> {
    let first = losses.next()?;
    Some(match losses.count() {
        0 => first,
        more => format!("{first} (and {more} more like it)"),
    })
}

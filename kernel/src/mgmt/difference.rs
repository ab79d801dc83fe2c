//! What a new configuration changes, in words for the operator.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::format;
use alloc::string::{String, ToString};
use alloc::vec::Vec;
use core::fmt::Display;
use core::net::SocketAddr;

use super::json::{Json, object};
use nvmf::Transport;

use crate::config::{Config, Part, Port, Secrets, Subsystem, UNCHANGED};
use crate::gather::gather;

/// Further changes are only counted.
const MAX_TEXT: usize = 128 << 10;

pub(super) struct Change {
    action: &'static str,
    what: String,
    details: String,
}

impl Json for Change {
    fn write(&self, out: &mut String) {
        object! { "action": self.action, "what": self.what, "details": self.details }.write(out);
    }
}

#[derive(Default)]
pub(super) struct Difference {
    pub listed: Vec<Change>,
    pub unlisted: usize,
    text: usize,
}

impl Difference {
    pub fn between(old: &Config, new: &Config) -> Self {
        let mut all = Self::default();
        all.table(
            "network",
            Some(Part::Network(&old.network)),
            Some(Part::Network(&new.network)),
        );
        all.table(
            "management's network",
            old.management_network().map(Part::ManagementNetwork),
            new.management_network().map(Part::ManagementNetwork),
        );
        let port_of = |port: &Port| (port.service, port.transport);
        for ((service, _), old, new) in pairs(&old.ports, &new.ports, port_of) {
            all.table(
                format_args!("port {service}"),
                old.map(Part::Port),
                new.map(Part::Port),
            );
        }
        for (name, old, new) in pairs(&old.volume_groups, &new.volume_groups, |it| &it.name) {
            all.table(
                format_args!("volume group {name}"),
                old.map(Part::VolumeGroup),
                new.map(Part::VolumeGroup),
            );
        }
        for (nqn, old, new) in pairs(&old.subsystems, &new.subsystems, |it| it.nqn.as_str()) {
            all.subsystem(nqn, old, new);
        }
        for (nqn, old, new) in pairs(&old.hosts, &new.hosts, |host| host.nqn.as_str()) {
            all.table(
                format_args!("keys of host {nqn}"),
                old.map(Part::Host),
                new.map(Part::Host),
            );
        }
        for ((ip, port, transport), old, _) in pairs(&old.referrals, &new.referrals, |to| {
            (to.address, to.service, to.transport)
        }) {
            let over = match transport {
                Transport::Rdma => "",
                Transport::Tcp => " over TCP",
            };
            all.member(
                format_args!("referral to {}{over}", SocketAddr::new(ip, port)),
                old.is_some(),
            );
        }
        all.table(
            "pool",
            Some(Part::Pool(&old.pool)),
            Some(Part::Pool(&new.pool)),
        );
        all.table(
            "polling",
            Some(Part::Polling(&old.polling)),
            Some(Part::Polling(&new.polling)),
        );
        let [old_drives, new_drives] = [old, new].map(|it| Some(Part::Drives(&it.drives)));
        all.table("drives", old_drives, new_drives);
        let [old_adapter, new_adapter] = [old, new].map(|it| Some(Part::Adapter(&it.adapter)));
        all.table("adapter", old_adapter, new_adapter);
        all.table(
            "log",
            old.log.as_ref().map(Part::Log),
            new.log.as_ref().map(Part::Log),
        );
        all.table(
            "time",
            old.time.as_ref().map(Part::Time),
            new.time.as_ref().map(Part::Time),
        );
        let [old_state, new_state] = [old, new].map(|it| it.state.as_ref().map(Part::State));
        let [old, new] = [old, new].map(|it| it.management.as_ref().map(Part::Management));
        all.table("management", old, new);
        all.table("state", old_state, new_state);
        all
    }

    /// Adds what will be written to the drives of a group.
    pub fn on_drives(&mut self, group: &str, details: &str) {
        self.add(
            "change",
            format_args!("volume group {group}"),
            details.into(),
        );
    }

    /// Logs the first few changes. More would hold up the control core, and push other lines out.
    pub fn log(&self, client: impl Display) {
        const MOST_LINES: usize = 16;
        const MAX_LOGGED: usize = 256;
        for change in self.listed.iter().take(MOST_LINES) {
            let (action, what) = (change.action, &change.what);
            let details = &change.details[..change.details.floor_char_boundary(MAX_LOGGED)];
            let colon = if details.is_empty() { "" } else { ": " };
            log::info!("change from {client}: {action} {what}{colon}{details}");
        }
        if let more @ 1.. = self.listed.len().saturating_sub(MOST_LINES) + self.unlisted {
            log::info!("change from {client}: and {more} more");
        }
    }

    fn subsystem(&mut self, nqn: &str, old: Option<&Subsystem>, new: Option<&Subsystem>) {
        self.table(
            format_args!("subsystem {nqn}"),
            old.map(Part::Settings),
            new.map(Part::Settings),
        );
        let both = [old, new];
        let [was_open, is_open] = both.map(|it| it.is_some_and(|it| it.allow_any_host));
        if was_open != is_open {
            self.member(format_args!("access of any host to {nqn}"), was_open);
        }
        let [old, new] = both.map(|it| it.map_or(&[][..], |it| &it.allowed_hosts));
        for (host, old, _) in pairs(old, new, String::as_str) {
            self.member(format_args!("access of {host} to {nqn}"), old.is_some());
        }
        let [old, new] = both.map(|it| it.map_or(&[][..], |it| &it.ana_groups));
        for (id, old, new) in pairs(old, new, |group| group.id) {
            self.table(
                format_args!("ANA group {id} of {nqn}"),
                old.map(Part::AnaGroup),
                new.map(Part::AnaGroup),
            );
        }
        let [old, new] = both.map(|it| it.map_or(&[][..], |it| &it.namespaces));
        for (id, old, new) in pairs(old, new, |namespace| namespace.id) {
            self.table(
                format_args!("namespace {id} of {nqn}"),
                old.map(Part::Namespace),
                new.map(Part::Namespace),
            );
        }
    }

    /// Something that is either there or not.
    fn member(&mut self, what: impl Display, was_there: bool) {
        self.add(
            if was_there { "remove" } else { "add" },
            what,
            String::new(),
        );
    }

    fn table(&mut self, what: impl Display, old: Option<Part<'_>>, new: Option<Part<'_>>) {
        let action = match (old, new) {
            (None, _) => "add",
            (_, None) => "remove",
            _ => "change",
        };
        let secrets = [old, new].map(|part| settings(part, Secrets::Hidden));
        let is_secret = |key: &String| {
            let mut values = secrets.iter().filter_map(|settings| settings.get(key));
            values.any(|value| value.contains(UNCHANGED))
        };
        let [old, new] = [old, new].map(|part| settings(part, Secrets::Shown));
        if old == new {
            return;
        }
        let keys: BTreeSet<_> = gather(old.keys().chain(new.keys()));
        let describe = |key: &String| match (old.get(key), new.get(key)) {
            (old, new) if old == new => None,
            (_, None) if action == "remove" => None,
            (_, None) if key == "subsystems" => Some("all subsystems".into()),
            (_, None) => Some(format!("no {key}")),
            (Some(old), Some(new)) if is_secret(key) && new.contains(&**old) => {
                Some(format!("a second {key}"))
            }
            (Some(old), Some(new)) if is_secret(key) && old.contains(&**new) => {
                Some(format!("one {key} fewer"))
            }
            _ if is_secret(key) || key == "certificate" => Some(format!("a new {key}")),
            // The name has them, or they say nothing.
            (None, Some(new))
                if new == "false" || ["id", "name", "nqn", "service"].contains(&key.as_str()) =>
            {
                None
            }
            (None, Some(new)) => Some(format!("{key} = {new}")),
            (Some(old), Some(new)) => Some(format!("{key} = {new} (was {old})")),
        };
        let details: Vec<_> = keys.into_iter().filter_map(describe).collect();
        self.add(action, what, details.join(", "));
    }

    fn add(&mut self, action: &'static str, what: impl Display, details: String) {
        if self.text >= MAX_TEXT {
            self.unlisted += 1;
            return;
        }
        let what = what.to_string();
        self.text += size_of::<Change>() + what.len() + details.len();
        self.listed.push(Change {
            action,
            what,
            details,
        });
    }
}

/// A table's keys and values, as the canonical form spells them.
fn settings(part: Option<Part<'_>>, secrets: Secrets) -> BTreeMap<String, String> {
    let mut text = String::new();
    part.map(|part| part.write(&mut text, secrets));
    // The canonical form leaves this default out.
    if matches!(part, Some(Part::Management(it)) if it.scheme == crate::config::Scheme::Https) {
        text += "tls = true\n";
    }
    let pairs = text.lines().filter_map(|line| line.split_once(" = "));
    gather(pairs.map(|(key, value)| (key.into(), value.into())))
}

/// Matches the members of two lists by name, and gives those that differ.
fn pairs<'a, T: PartialEq, N: Ord>(
    old: &'a [T],
    new: &'a [T],
    name: impl Fn(&'a T) -> N,
) -> impl Iterator<Item = (N, Option<&'a T>, Option<&'a T>)> {
    let mut both: BTreeMap<N, (Option<&T>, Option<&T>)> = BTreeMap::new();
    if old != new {
        old.iter()
            .for_each(|it| both.entry(name(it)).or_default().0 = Some(it));
        new.iter()
            .for_each(|it| both.entry(name(it)).or_default().1 = Some(it));
    }
    let differing = both.into_iter().filter(|(_, (old, new))| old != new);
    differing.map(|(name, (old, new))| (name, old, new))
}

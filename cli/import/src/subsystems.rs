//! nvmet's subsystems.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use nvmf::AnaState;
use toml::{Table, toml};

use crate::drives::Drives;
use crate::hosts::Hosts;
use crate::json::{Notes, Object};
use crate::namespaces::{self, Exports, Namespace};
use crate::ports::Port;
use crate::selection::Selection;
use crate::{Report, check};

/// A subsystem that Pollux could serve.
pub(crate) struct Subsystem {
    /// How a message about it starts.
    pub name: String,
    pub nqn: String,
    /// Its `[[subsystem]]` table, without the tables inside.
    table: Table,
    /// An error says why that namespace is left out.
    namespaces: Vec<Result<Namespace>>,
    notes: Notes,
}

pub(crate) fn read(
    root: &mut Object,
    hosts: &Hosts,
    drives: &Drives<'_>,
    report: &mut Report,
) -> Result<Vec<Subsystem>> {
    let (mut subsystems, mut nqns) = (Vec::new(), BTreeSet::new());
    for mut entry in root.parts("subsystems")? {
        let nqn = entry.identify("subsystem", "nqn")?;
        if !nqns.insert(nqn.clone()) {
            bail!(entry.about("it is there twice; remove one, or save the file again"));
        }
        subsystems.extend(report.or_leave_out(subsystem(entry, nqn, hosts, drives)));
    }
    Ok(subsystems)
}

fn subsystem(
    mut entry: Object,
    nqn: String,
    hosts: &Hosts,
    drives: &Drives<'_>,
) -> Result<Subsystem> {
    for mut passthru in entry.objects("passthru")? {
        if passthru.flag("enable")? {
            return Err(entry.error(
                "it is a passthru subsystem, and the file does not list its namespaces; add them \
                 by hand",
            ));
        }
    }
    let mut allowed = entry.texts("allowed_hosts")?;
    for host in allowed.iter().filter(|&host| !hosts.names.contains(host)) {
        entry.note(format!(
            "allowed_hosts: the file has no host {host:?}, so it has no key for it"
        ));
    }
    let mut table = attributes(entry.object("attr")?, !allowed.is_empty())?;
    allowed.retain(|host| !hosts.barred.contains(host));
    table.insert("nqn".into(), nqn.as_str().into());
    table.insert("allowed_hosts".into(), allowed.into());
    check::subsystem(table.clone()).map_err(|error| entry.error(error))?;
    let namespaces = entry.parts("namespaces")?.into_iter();
    Ok(Subsystem {
        name: entry.about(""),
        nqn,
        table,
        namespaces: namespaces.map(|it| namespaces::read(it, drives)).collect(),
        notes: entry.finish(),
    })
}

/// An absent attribute gets nvmet's default, not ours, since that is what hosts saw.
fn attributes(mut attr: Object, lists_hosts: bool) -> Result<Table> {
    let mut any_host = attr.flag("allow_any_host")?;
    // nvmetcli restores the list first, and nvmet then refuses the attribute.
    if any_host && lists_hosts {
        attr.note("allow_any_host: it contradicts allowed_hosts, so only those are admitted");
        any_host = false;
    }
    let model = attr.text("model")?.unwrap_or("Linux".into());
    let first_id = attr.text("cntlid_min")?.unwrap_or("1".into());
    let last_id = attr.text("cntlid_max")?.unwrap_or("65519".into());
    let mut table = toml! {
        allow_any_host = any_host
        model = model
        controller_ids = [first_id, last_id]
    };
    table.extend(
        attr.text("serial")?
            .map(|serial| ("serial".into(), serial.into())),
    );
    attr.drop_default("version", &["1.3"]);
    attr.drop_default("ieee_oui", &["0x000000"]);
    attr.drop_default("qid_max", &["128"]);
    attr.drop_default("pi_enable", &["0"]);
    attr.finish();
    Ok(table)
}

impl Subsystem {
    pub fn is_served_by(&self, port: &Port) -> bool {
        port.subsystems.contains(&self.nqn)
    }

    pub fn admits(&self, host: &str) -> bool {
        let mut listed = self.table["allowed_hosts"].as_array().into_iter().flatten();
        self.table["allow_any_host"].as_bool() == Some(true)
            || listed.any(|it| it.as_str() == Some(host))
    }

    /// Its enabled namespaces on whole drives.
    pub fn exported(&self) -> impl Iterator<Item = &Namespace> + Clone {
        self.namespaces.iter().flatten()
    }

    /// Gives its `[[subsystem]]` table, if the selected ports served it.
    pub fn carry(
        &self,
        selection: &Selection<'_>,
        exports: &mut Exports,
        report: &mut Report,
    ) -> Option<Table> {
        let name = &self.name;
        let ports = Vec::from_iter(selection.ports_of(self));
        if ports.is_empty() {
            report.leave_out(format!("{name}no port that is carried over serves it"));
            return None;
        }
        report.keep(&self.notes);
        let (mut namespaces, mut groups) = (Vec::new(), BTreeSet::new());
        let mut has_reservations = false;
        for namespace in &self.namespaces {
            match namespace {
                Err(reason) => report.leave_out(reason),
                Ok(namespace) => {
                    if let Some(table) = report.or_leave_out(exports.add(&self.nqn, namespace)) {
                        report.keep(&namespace.notes);
                        groups.insert(namespace.ana_group());
                        has_reservations |= namespace.has_reservations;
                        namespaces.push(table);
                    }
                }
            }
        }
        let mut table = self.table.clone();
        let groups = self.ana_groups(&groups, &ports, report);
        // A listed group makes a subsystem shared, and a shared one could fence no host.
        if has_reservations && !groups.is_empty() {
            table.insert("shared".into(), false.into());
            report.notes.push(format!(
                "{name}it has shared = false, so that it offers reservations; they bind only \
                 this appliance, so no other may serve its drives"
            ));
        }
        table.insert("ana_group".into(), groups.into());
        table.insert("namespace".into(), namespaces.into());
        Some(table)
    }

    /// nvmet keeps ANA states by port, and Pollux by subsystem. Optimized groups are not listed.
    fn ana_groups(&self, ids: &BTreeSet<u32>, ports: &[&Port], report: &mut Report) -> Vec<Table> {
        let mut groups = Vec::new();
        for &id in ids {
            let first = ports[0].ana_state(id);
            let state = first.name();
            if ports.iter().any(|port| port.ana_state(id) != first) {
                report.notes.push(format!(
                    "{}ANA group {id} differs from port to port; it is {state:?} on all",
                    self.name
                ));
            }
            if first != AnaState::Optimized {
                groups.push(toml! {
                    id = id
                    state = state
                });
            }
        }
        groups
    }
}

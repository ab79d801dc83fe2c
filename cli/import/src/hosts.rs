//! nvmet's hosts. They matter only for their keys, since each subsystem lists those that it admits.

use std::collections::BTreeSet;

use anyhow::Result;
use toml::{Table, toml};

use crate::json::{Notes, Object};
use crate::{Report, check};

#[derive(Default)]
pub(crate) struct Hosts {
    /// The NQN of every host in the file.
    pub names: BTreeSet<String>,
    /// Those that are left out. No subsystem may list them, or they would get in without a key.
    pub barred: BTreeSet<String>,
    /// A `[[host]]` table for each of the others that has a key.
    pub tables: Vec<Table>,
}

pub(crate) fn read(root: &mut Object, report: &mut Report) -> Result<Hosts> {
    let mut hosts = Hosts::default();
    for mut entry in root.parts("hosts")? {
        let nqn = entry.identify("host", "nqn")?;
        hosts.names.insert(nqn.clone());
        let notes = Notes::clone(&entry.notes);
        match host(entry, &nqn) {
            Ok(table) => {
                report.keep(&notes);
                hosts.tables.extend(table);
            }
            Err(error) => {
                report.leave_out(format!("{error}. Until then, no subsystem lists this host"));
                hosts.barred.insert(nqn);
            }
        }
    }
    Ok(hosts)
}

/// An absent setting gets nvmet's default, not ours.
fn host(mut entry: Object, nqn: &str) -> Result<Option<Table>> {
    let mut chap = entry.object("dhchap")?;
    let (key, controller_key) = (chap.text("key")?, chap.text("ctrl_key")?);
    let hash = chap.text("hash")?.unwrap_or("sha256".into()).to_lowercase();
    let hash = hash.trim_start_matches("hmac(").trim_end_matches(')');
    let group = chap
        .text("dhgroup")?
        .filter(|name| !name.eq_ignore_ascii_case("null"));
    let group = group.unwrap_or("none".into());
    chap.refuse_rest()?;
    entry.refuse_rest()?;
    let Some(key) = key else {
        if controller_key.is_some() {
            chap.note("ctrl_key: dropped, as a host without a key does not authenticate");
        }
        return Ok(None);
    };
    let mut table = toml! {
        nqn = nqn
        key = key
        hash = hash
        dh_group = group
    };
    table.extend(controller_key.map(|key| ("controller_key".into(), key.into())));
    check::host(table.clone()).map_err(|error| entry.error(error))?;
    Ok(Some(table))
}

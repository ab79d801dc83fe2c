//! nvmet's subsystems and their namespaces.

use std::collections::BTreeSet;

use anyhow::Result;
use toml::{Table, toml};

use super::{
    drives::{Drives, is_partition, is_whole_drive},
    json::Object,
    ports::{Link, Links},
};

/// Gives the `[[subsystem]]` tables. What nvmet did not export is left out.
pub(super) fn convert(
    root: &mut Object<'_>,
    links: &Links,
    drives: &mut Drives<'_>,
) -> Result<Vec<Table>> {
    let mut tables = Vec::new();
    for mut subsystem in root.objects("subsystems")? {
        let nqn = subsystem.identify("subsystem", "nqn")?;
        let serving: Vec<_> = links
            .iter()
            .filter(|link| link.subsystems.contains(&nqn))
            .collect();
        let ports = serving.len();
        if ports == 0 && !links.is_empty() {
            subsystem.note("left out, because no port serves it");
            continue;
        }
        if ports == 0 || ports < links.len() {
            subsystem.note("the choice of ports: Pollux serves it on every port");
        }
        let mut table = attributes(subsystem.object("attr")?)?;
        table.insert("nqn".into(), nqn.into());
        table.insert(
            "allowed_hosts".into(),
            subsystem.texts("allowed_hosts")?.into(),
        );
        let mut namespaces = Vec::new();
        for entry in subsystem.objects("namespaces")? {
            namespaces.extend(namespace(entry, drives)?);
        }
        let groups = ana_groups(&subsystem, &namespaces, &serving);
        table.insert("ana_group".into(), groups.into());
        table.insert("namespace".into(), namespaces.into());
        subsystem.finish();
        tables.push(table);
    }
    Ok(tables)
}

/// nvmet keeps ANA states by port, and Pollux by subsystem. It lists none if all are optimized.
fn ana_groups(subsystem: &Object<'_>, namespaces: &[Table], ports: &[&Link]) -> Vec<Table> {
    let used = namespaces
        .iter()
        .filter_map(|it| it["ana_group"].as_integer());
    let mut groups = Vec::new();
    for id in BTreeSet::from_iter(used.flat_map(u32::try_from)) {
        // On a port that does not list it, only group 1 can be reached.
        let unlisted = if id == 1 { "optimized" } else { "inaccessible" };
        let mut states = ports
            .iter()
            .map(|port| port.ana_states.get(&id).map_or(unlisted, String::as_str));
        let state = states.next().unwrap_or("optimized");
        if states.any(|other| other != state) {
            subsystem.note(format!(
                "ANA group {id} differs from port to port; it is {state:?} on all"
            ));
        }
        if state != "optimized" {
            groups.push(toml! {
                id = id
                state = state
            });
        }
    }
    groups
}

/// An absent attribute gets nvmet's default, not ours, since that is what hosts saw.
fn attributes(mut attr: Object<'_>) -> Result<Table> {
    let any_host = attr.flag("allow_any_host")?;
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

fn namespace(mut namespace: Object<'_>, drives: &mut Drives<'_>) -> Result<Option<Table>> {
    let id = namespace.identify("namespace", "nsid")?;
    if !namespace.flag("enable")? {
        namespace.note("left out, because it is disabled");
        return Ok(None);
    }
    let mut table = device(namespace.object("device")?, drives)?;
    table.insert("id".into(), id.into());
    let mut ana = namespace.object("ana")?;
    let group = ana.number("grpid")?.or(namespace.number("ana_grpid")?);
    table.insert("ana_group".into(), group.unwrap_or(1).into());
    ana.finish();
    // Pollux offers reservations without being asked.
    let mut reservations = namespace.object("resv")?;
    reservations.flag("enable")?;
    reservations.finish();
    namespace.finish();
    Ok(Some(table))
}

fn device(mut device: Object<'_>, drives: &mut Drives<'_>) -> Result<Table> {
    let path = device.required("path")?;
    if !is_whole_drive(&path) {
        device.note(format!(
            "path: {path:?} may be a partition, a volume or a file, but Pollux exports the WHOLE \
             drive; copy the data to a drive of its own first"
        ));
    }
    if let Some(id) = drives.guessed_namespace(&path) {
        device.note(format!(
            "path: {path:?} is taken to be namespace {id} of its drive; check that with `nvme get-ns-id`"
        ));
    }
    let mut table = drives.backing(&path);
    // A host would know the whole drive by the partition's identity, and write to the wrong blocks.
    if is_partition(&path) {
        table.insert("read_only".into(), true.into());
        device.note(
            "read_only is set for safety; remove it once the data has been copied".to_owned(),
        );
    }
    for key in ["uuid", "nguid"] {
        let is_set = |id: &String| id.contains(|c| c != '0' && c != '-');
        match device.text(key)?.filter(is_set) {
            Some(id) => table.extend([(key.to_owned(), id.into())]),
            None => device.note(format!(
                "{key}: there is none, but Pollux generates one, so hosts must connect afresh"
            )),
        }
    }
    device.finish();
    Ok(table)
}

//! nvmet's hosts. They matter only for their keys, since each subsystem lists those that it admits.

use anyhow::Result;
use toml::{Table, toml};

use super::json::Object;

/// Gives the `[[host]]` tables. An absent setting gets nvmet's default, not ours.
pub(super) fn convert(root: &mut Object<'_>) -> Result<Vec<Table>> {
    let mut tables = Vec::new();
    for mut host in root.objects("hosts")? {
        let nqn = host.identify("host", "nqn")?;
        let mut chap = host.object("dhchap")?;
        let (key, controller_key) = (chap.text("key")?, chap.text("ctrl_key")?);
        let hash = chap.text("hash")?.unwrap_or("sha256".into()).to_lowercase();
        let hash = hash.trim_start_matches("hmac(").trim_end_matches(')');
        let group = chap
            .text("dhgroup")?
            .filter(|name| !name.eq_ignore_ascii_case("null"));
        let group = group.unwrap_or("none".into());
        if let Some(key) = key {
            let mut table = toml! {
                nqn = nqn
                key = key
                hash = hash
                dh_group = group
            };
            table.extend(controller_key.map(|key| ("controller_key".into(), key.into())));
            tables.push(table);
        } else if controller_key.is_some() {
            chap.note("ctrl_key: left out, because without a key of its own the host does not authenticate");
        }
        chap.finish();
        host.finish();
    }
    Ok(tables)
}

//! What runs when the boot file has been edited since a configuration was saved.
//!
//! Editing is the way back from a lost token or a wrong address. The rest of the file may be long
//! out of date, so the saved configuration stays, and only what was edited is laid over it. To
//! tell what that is, a saved text ends in a comment with a digest of each table of the boot file.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::format;
use alloc::string::{String, ToString};
use alloc::vec::Vec;

use sha2::{Digest, Sha256};

use crate::config::{self, Config, Port, Secrets};
use crate::gather::gather;

const LINEAGE: &str = "# pollux.toml had:";
const ADAPTER: &str = "adapter";

/// Lays an edited table of the boot file over the saved configuration.
type Overlay = fn(saved: &mut Config, file: &Config);

const TABLES: [(&str, Overlay); 13] = [
    ("network", |saved, file| saved.network = file.network),
    ("port", replace_ports),
    ("subsystem", narrow_access),
    // The file's keys may be ones that were withdrawn.
    ("host", |_, _| {}),
    ("referral", |saved, file| {
        saved.referrals = file.referrals.clone();
    }),
    ("pool", |saved, file| saved.pool = file.pool),
    ("polling", |saved, file| saved.polling = file.polling),
    ("drives", |saved, file| saved.drives = file.drives),
    (ADAPTER, |saved, file| saved.adapter = file.adapter),
    ("log", |saved, file| saved.log = file.log),
    ("time", |saved, file| saved.time = file.time),
    ("management", |saved, file| {
        if let (Some(saved), Some(file)) = (&mut saved.management, &file.management) {
            if (saved.scheme, saved.network) != (file.scheme, file.network) {
                log::warn!(
                    "management has pollux.toml's `tls` and `network`, which differ from the \
                     saved ones: apply those again if you still want them"
                );
            }
            (saved.service, saved.scheme, saved.network) =
                (file.service, file.scheme, file.network);
        }
    }),
    ("state", |saved, file| saved.state = file.state.clone()),
];

/// The comment that ends each text that is saved under this boot file.
pub(super) fn lineage(file: &Config) -> String {
    let tables = TABLES.iter().filter(|it| has_digest(file, it.0));
    let digests = Vec::from_iter(tables.map(|it| table_digest(file, it.0)));
    format!("\n{LINEAGE} {} {}\n", digests.join(" "), token_digest(file))
}

/// Older lineages have no digest of `[adapter]`, and an unedited file must still match them.
fn has_digest(file: &Config, table: &str) -> bool {
    table != ADAPTER || file.adapter != config::Adapter::DEFAULT
}

/// The digests at the end of a saved text.
pub(super) fn lineage_of(text: &[u8]) -> Option<&str> {
    let last_line = text.trim_ascii_end().rsplit(|&byte| byte == b'\n').next()?;
    str::from_utf8(last_line).ok()?.strip_prefix(LINEAGE)
}

fn table_digest(file: &Config, table: &str) -> String {
    let (mut hasher, mut text) = (Sha256::new(), String::new());
    // The token has a digest of its own.
    let secrets = match table {
        "management" => Secrets::Hidden,
        _ => Secrets::Shown,
    };
    // Groups say where namespaces are. A digest of their own would be new to every older lineage.
    let belongs = |key| key == table || (key, table) == ("volume_group", "subsystem");
    for part in file.parts().filter(|part| belongs(part.table())) {
        text.clear();
        let _ = part.write(&mut text, secrets);
        hasher.update(&text);
    }
    // Unseen, an edit to it would pass for one to a comment, which brings the token back.
    let management = file.management.as_ref().filter(|_| table == "management");
    if let Some(token) = management.and_then(|it| it.read_token.as_ref()) {
        hasher.update(token.reveal());
    }
    word(table, hasher)
}

fn token_digest(file: &Config) -> String {
    let token = file.management.as_ref().map_or("", |it| it.token.reveal());
    word("token", Sha256::new_with_prefix(token))
}

/// Such as `network=0123456789abcdef`.
fn word(name: &str, hasher: Sha256) -> String {
    let digest = hasher.finalize();
    let start = u64::from_be_bytes(core::array::from_fn(|index| digest[index]));
    format!("{name}={start:016x}")
}

/// The saved `text`, with the edits of `file`. Without a lineage, anything may have been edited.
pub(super) fn merge(text: &[u8], file: &Config) -> Result<Config, config::Error> {
    let mut config = Config::parse(text)?;
    let lineage = lineage_of(text);
    let before: Vec<_> = lineage.unwrap_or_default().split_whitespace().collect();
    let is_new = |digest: String| !before.contains(&digest.as_str());
    let mut edits = Vec::new();
    for (table, overlay) in TABLES {
        let is_edited = match has_digest(file, table) {
            true => is_new(table_digest(file, table)),
            false => before.iter().any(|word| word.starts_with(table)),
        };
        if is_edited {
            overlay(&mut config, file);
            edits.push(table);
        }
    }
    if lineage.is_none() {
        keep_what_both_serve(&mut config, file);
    }
    let served: BTreeSet<_> = gather(config.subsystems.iter().map(|it| &it.nqn));
    for listed in config.ports.iter_mut().flat_map(|it| &mut it.subsystems) {
        listed.retain(|nqn| served.contains(nqn));
    }
    // An edit to a table must not bring back a token that was withdrawn. One that changes only
    // comments can have no other purpose.
    if is_new(token_digest(file)) || edits.is_empty() {
        match (&mut config.management, &file.management) {
            (Some(saved), Some(edited)) => saved.token = edited.token.clone(),
            (saved, edited) => *saved = edited.clone(),
        }
        edits.push("token");
    }
    // Tables from two files may contradict each other.
    let config = Config::parse(config.to_string().as_bytes())?;
    log::warn!(
        "configuration: the saved one, with pollux.toml's edits to: {}",
        edits.join(", ")
    );
    if edits.iter().any(|it| ["subsystem", "host"].contains(it)) {
        log::warn!(
            "pollux.toml can only take a host off a saved subsystem's list: \
             use `pollux apply` for every other change to subsystems and keys"
        );
    }
    Ok(config)
}

/// The release that saved no lineage ran an edited file alone, so either may be the newer word.
fn keep_what_both_serve(saved: &mut Config, file: &Config) {
    let listed: BTreeMap<_, _> = gather(file.subsystems.iter().map(|it| (&it.nqn, it)));
    saved.subsystems.retain_mut(|subsystem| {
        let Some(edited) = listed.get(&subsystem.nqn) else {
            return false;
        };
        subsystem.namespaces.retain_mut(|it| {
            let mut same = edited.namespaces.iter();
            let same = same.find(|other| (other.id, &other.backing) == (it.id, &it.backing));
            same.map(|other| it.read_only |= other.read_only).is_some()
        });
        true
    });
    let keyed: BTreeSet<_> = gather(saved.hosts.iter().map(|it| it.nqn.clone()));
    let added = file.hosts.iter().filter(|it| !keyed.contains(&it.nqn));
    saved.hosts.extend(added.cloned());
}

/// A port that is in both keeps its TLS, and serves only the subsystems that both give it. A new one
/// without a list may be any saved port under another number, so it serves only what they all do.
fn replace_ports(saved: &mut Config, file: &Config) {
    let old = core::mem::replace(&mut saved.ports, file.ports.clone());
    let lists = old.iter().filter_map(|it| it.subsystems.clone());
    let everywhere = lists.reduce(|all, listed| &all & &listed);
    for new in &mut saved.ports {
        let is_same = |it: &&Port| (it.transport, it.service) == (new.transport, new.service);
        let most = match old.iter().find(is_same) {
            Some(same) => {
                new.tls.0 |= same.tls.0;
                same.subsystems.clone()
            }
            None => everywhere.clone().filter(|_| new.subsystems.is_none()),
        };
        if let Some(mut listed) = most {
            listed.retain(|nqn| new.serves(nqn));
            new.subsystems = Some(listed);
        }
    }
}

/// A subsystem that is in both admits only the hosts that both admit.
fn narrow_access(saved: &mut Config, file: &Config) {
    let closed = file.subsystems.iter().filter(|it| !it.allow_any_host);
    let lists: BTreeMap<_, _> = gather(closed.map(|it| (&it.nqn, &it.allowed_hosts)));
    for subsystem in &mut saved.subsystems {
        let Some(&listed) = lists.get(&subsystem.nqn) else {
            continue;
        };
        if core::mem::take(&mut subsystem.allow_any_host) {
            subsystem.allowed_hosts = listed.clone();
        } else {
            let listed: BTreeSet<_> = gather(listed.iter());
            subsystem.allowed_hosts.retain(|it| listed.contains(it));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Config {
        Config::parse(text.as_bytes()).unwrap()
    }

    const FILE: &str = "management.token = 'first'
        network.address = '192.0.2.10/24'
        subsystem = [{ nqn = 'a', allowed_hosts = ['out', 'in'] }, { nqn = 'gone', allow_any_host = true }]";
    const SAVED: &str = "management = { token = 'lost', service = 81 }
        network.address = '192.0.2.11/24'
        port = [{ transport = 'tcp' }]
        subsystem = [{ nqn = 'a', allowed_hosts = ['in', 'new'] }, { nqn = 'b', allow_any_host = true }]";

    fn boot(saved: &str, edited: &str) -> Result<Config, config::Error> {
        let text = parse(saved).to_string() + &lineage(&parse(FILE));
        merge(text.as_bytes(), &parse(edited))
    }

    #[test]
    fn a_new_token_changes_nothing_else() {
        let edited = FILE.replace("first", "next") + " # A comment.";
        let expected = SAVED.replace("lost", "next");
        assert_eq!(boot(SAVED, &edited), Ok(parse(&expected)));

        let commented = boot(SAVED, &format!("{FILE} # A comment."));
        assert_eq!(commented, Ok(parse(&SAVED.replace("lost", "first"))));

        let (_, unmanaged) = SAVED.split_once('\n').unwrap();
        let expected = format!("management.token = 'next'\n{unmanaged}");
        assert_eq!(boot(unmanaged, &edited), Ok(parse(&expected)));
    }

    #[test]
    fn an_edited_key_brings_no_token_back() {
        let [before, after] = [
            "DHHC-1:00:AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQHMnzFi:",
            "DHHC-1:00:AgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgJvwX3v:",
        ]
        .map(|key| parse(&format!("{FILE}\nhost = [{{ nqn = 'in', key = '{key}' }}]")));
        let text = parse(SAVED).to_string() + &lineage(&before);
        assert_eq!(merge(text.as_bytes(), &after), Ok(parse(SAVED)));
    }

    #[test]
    fn an_edited_read_token_brings_no_token_back() {
        let [before, after] = ["one", "two"].map(|it| {
            parse(&format!(
                "management.read_token = '{it}-of-sixteen-letters'\n{FILE}"
            ))
        });
        let text = parse(SAVED).to_string() + &lineage(&before);
        let merged = merge(text.as_bytes(), &after).unwrap();
        assert_eq!(merged.management.unwrap().token.reveal(), "lost");
    }

    #[test]
    fn an_edited_table_replaces_the_saved_one_and_brings_no_token_back() {
        let expected = SAVED.replace(".11/", ".12/");
        assert_eq!(
            boot(SAVED, &FILE.replace(".10/", ".12/")),
            Ok(parse(&expected))
        );
        let clash = boot(SAVED, &format!("{FILE}\nport = [{{ service = 81 }}]"));
        assert!(clash.unwrap_err().cause.contains("both have the port"));
    }

    #[test]
    fn an_edited_port_gains_no_subsystem_and_names_none_that_has_gone() {
        let saved = |ports| SAVED.replace("{ transport = 'tcp' }", ports);
        let before = saved("{ subsystems = ['b'] }, { service = 2, subsystems = ['a', 'b'] }");
        let ports =
            "{}, { service = 2, subsystems = ['a'] }, { service = 3, subsystems = ['gone'] }";
        let after = saved(
            "{ subsystems = ['b'] }, { service = 2, subsystems = ['a'] }, \
             { service = 3, subsystems = [] }",
        );
        let edited = format!("{FILE}\nport = [{ports}]");
        assert_eq!(boot(&before, &edited), Ok(parse(&after)));

        let renumbered = format!("{FILE}\nport = [{{ service = 4 }}]");
        let after = saved("{ service = 4, subsystems = ['b'] }");
        assert_eq!(boot(&before, &renumbered), Ok(parse(&after)));
    }

    #[test]
    fn an_edited_port_keeps_its_tls_and_is_not_taken_for_its_namesake() {
        let saved = |ports| SAVED.replace("{ transport = 'tcp' }", ports);
        let before = "{}, { transport = 'tcp', tls = true, subsystems = ['b'] }";
        let edited = format!("{FILE}\nport = [{{}}, {{ transport = 'tcp' }}]");
        assert_eq!(boot(&saved(before), &edited), Ok(parse(&saved(before))));
    }

    #[test]
    fn what_the_first_release_saved_serves_nothing_that_the_edited_file_lacks() {
        let file = |namespaces: &str, more: &str| {
            format!(
                "[[subsystem]]\nnqn = 'a'\nallow_any_host = true\nnamespace = [{namespaces}]\n{more}"
            )
        };
        let [kept, removed] = [1, 2].map(|id| format!("{{ id = {id}, drive = 'D{id}' }}"));
        let other = "[[subsystem]]\nnqn = 'b'\nallow_any_host = true";
        let saved = file(&format!("{kept}, {removed}"), other);
        let edited = parse(&file(&kept.replace('}', ", read_only = true }"), ""));
        assert_eq!(merge(saved.as_bytes(), &edited), Ok(edited));
    }

    #[test]
    fn a_host_gets_in_only_where_both_admit_it() {
        let accesses = [
            "allow_any_host = true",
            "allowed_hosts = []",
            "allowed_hosts = ['x']",
            "allowed_hosts = ['y', 'x']",
            "allowed_hosts = ['y']",
        ];
        let file = |access| format!("management.token = 't'\n[[subsystem]]\nnqn = 'a'\n{access}");
        let admits = |config: &Config, host: &str| {
            let subsystem = &config.subsystems[0];
            subsystem.allow_any_host || subsystem.allowed_hosts.contains(&host.into())
        };
        for (saved, edited) in accesses.iter().flat_map(|a| accesses.map(|b| (a, b))) {
            let (saved, edited) = (file(*saved), file(edited));
            let without_lineage = merge(saved.as_bytes(), &parse(&edited));
            for merged in [boot(&saved, &edited), without_lineage].map(Result::unwrap) {
                for host in ["x", "y", "z"] {
                    let both = admits(&parse(&saved), host) && admits(&parse(&edited), host);
                    assert_eq!(admits(&merged, host), both, "{host}\n{saved}\n{edited}");
                }
            }
        }
    }

    #[test]
    fn the_adapter_table_is_laid_over_when_it_comes_and_when_it_goes() {
        let parse = |text: &str| Config::parse(text.as_bytes()).unwrap();
        let (plain, tuned) = (parse(""), parse("adapter.start_delay_ms = 500"));
        assert!(!lineage(&plain).contains(ADAPTER));
        let merged = |saved: &Config, then: &Config, now: &Config| {
            let text = format!("{saved}{}", lineage(then));
            merge(text.as_bytes(), now).unwrap().adapter
        };
        assert_eq!(merged(&plain, &plain, &tuned), tuned.adapter);
        assert_eq!(merged(&tuned, &tuned, &plain), plain.adapter);
        let other_edit = parse("polling.spin = true");
        assert_eq!(merged(&tuned, &plain, &other_edit), tuned.adapter);
    }
}

//! The tables that hold secrets: `[[host]]` and `[management]`.

use alloc::{collections::BTreeMap, format, string::String, vec::Vec};
use core::fmt;
use nvmf::auth::{Group, Hash, Key};

use super::{
    Config, Error, Host, Management, Port, Purpose,
    subsystems::MAX_HOST_NQN,
    table::{HOST, MANAGEMENT, Table},
    value::{Unique, Value},
};

/// Stands for a secret in a configuration that was read back, and means "keep the current one".
pub const UNCHANGED: &str = "<unchanged>";

const MAX_HOSTS: usize = 1024;
const MIN_TOKEN: usize = 16;
const MAX_TOKEN: usize = 256;
const DEFAULT_SERVICE: u16 = 8080;

/// What a management request must present. `Debug` does not show it.
#[derive(Clone, PartialEq, Eq)]
pub struct Token(String);

impl Token {
    /// Reads 1 to 256 printable ASCII characters without spaces.
    pub fn parse(text: &str) -> Option<Self> {
        let fits = (1..=MAX_TOKEN).contains(&text.len());
        (fits && text != UNCHANGED && text.bytes().all(|byte| byte.is_ascii_graphic()))
            .then(|| Self(text.into()))
    }

    /// Refuses a token that is short enough to be guessed.
    pub fn check_length(&self) -> Result<(), Error> {
        if self.0.len() >= MIN_TOKEN {
            return Ok(());
        }
        Err(Error::in_file(
            format!("the token has fewer than {MIN_TOKEN} characters, so it could be guessed"),
            "set management.token to what `openssl rand -hex 16` prints",
        ))
    }

    /// The secret itself.
    pub fn reveal(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(..)")
    }
}

pub(super) fn hosts(root: Table<'_>, current: Option<&Config>) -> Result<Vec<Host>, Error> {
    let known = current.iter().flat_map(|config| &config.hosts);
    let known: BTreeMap<_, _> = known.map(|host| (host.nqn.as_str(), host)).collect();
    let mut nqns = Unique::default();
    let mut hosts = Vec::new();
    for table in root.tables("host", &HOST, MAX_HOSTS)? {
        let name = table.required("nqn", "\"nqn.2026-12.com.example:host1\"")?;
        let nqn = name.nqn(MAX_HOST_NQN)?;
        nqns.insert(nqn, name.place, "host")?;
        let known = known.get(nqn);
        let own = table.required("key", "\"DHHC-1:...\"")?;
        hosts.push(Host {
            nqn: nqn.into(),
            key: key(own, known.map(|host| &host.key))?,
            controller_key: table.optional("controller_key", |value| {
                key(value, known.and_then(|host| host.controller_key.as_ref()))
            })?,
            hash: table
                .optional("hash", |value| value.choice(&Hash::ALL, Hash::name))?
                .unwrap_or_default(),
            dh_group: table
                .optional("dh_group", |value| value.choice(&Group::ALL, Group::name))?
                .unwrap_or_default(),
        });
    }
    Ok(hosts)
}

fn key(value: Value<'_>, current: Option<&Key>) -> Result<Key, Error> {
    match value.as_text() {
        Some(UNCHANGED) => keep(value, current),
        Some(text) => Key::parse(text).map_err(|error| value.invalid(format!("{error}"))),
        None => Err(value.invalid("write what `nvme gen-dhchap-key` prints, in quotes")),
    }
}

pub(super) fn management(
    root: Table<'_>,
    ports: &[Port],
    purpose: Purpose<'_>,
) -> Result<Option<Management>, Error> {
    let Some(table) = root.optional("management", |value| value.table(&MANAGEMENT))? else {
        return Ok(None);
    };
    let service = table.optional("service", |value| value.number(1..=u16::MAX))?;
    let service = service.unwrap_or(DEFAULT_SERVICE);
    if ports.iter().any(|port| port.service == service) {
        return Err(table.place_of("service").error(
            format!("[management] and a [[port]] both have the port number {service}"),
            "change one of the two",
        ));
    }
    let value = table.required("token", "\"WHAT `openssl rand -hex 16` PRINTS\"")?;
    let token = if value.as_text() == Some(UNCHANGED) {
        let current = purpose
            .current()
            .and_then(|config| config.management.as_ref());
        keep(value, current.map(|management| &management.token))?
    } else {
        let cure = format!(
            "write {MIN_TOKEN} to {MAX_TOKEN} printable ASCII characters without spaces, in quotes"
        );
        value.parsed(&cure, Token::parse)?
    };
    if !matches!(purpose, Purpose::Boot) {
        let placed = |error: Error| value.place.error(error.cause, error.cure);
        token.check_length().map_err(placed)?;
    }
    Ok(Some(Management { service, token }))
}

fn keep<T: Clone>(value: Value<'_>, current: Option<&T>) -> Result<T, Error> {
    current.cloned().ok_or_else(|| {
        value.place.error(
            format!(
                "\"{UNCHANGED}\" keeps a running appliance's secret, and there is none to keep"
            ),
            "write the secret itself, which `pollux check` prints only with --show-secrets",
        )
    })
}

//! The tables that hold secrets: `[[host]]` and `[management]`.

use alloc::{collections::BTreeMap, format, string::String, vec::Vec};
use core::{fmt, ops::Deref};
use nvmf::auth::{self, Group, Hash, KeyKind};

use crate::schema::table;
use crate::subsystems::MAX_HOST_NQN;
use crate::table::Key;
use crate::value::{Unique, Value};
use crate::{Certificate, Error, Network, Port, Purpose, certificate};

/// Stands for a secret in a configuration that was read back, and means "keep the current one".
pub const UNCHANGED: &str = "<unchanged>";

const MAX_HOSTS: usize = 1024;
/// Of one host. An exported TLS key serves one subsystem only, so a host may need many.
const MAX_KEYS: usize = 64;
const MIN_TOKEN: usize = 16;
const MAX_TOKEN: usize = 256;
const DEFAULT_SERVICE: u16 = 8080;

table! {
    /// A `[[host]]` table: a host that must prove who it is.
    pub struct Host in "[[host]]", read(it, known: &BTreeMap<&str, &Host>) {
        /// Its name: unique, and at most 223 bytes.
        nqn: String = it.required("\"nqn.2026-12.com.example:host1\"")?.nqn(MAX_HOST_NQN)?.into(),
        /// What the host passes DH-HMAC-CHAP with. Only a host with a `tls_key` may have none.
        key: Keys = {
            let current = known.get(nqn.as_str()).map_or(&[][..], |host| &host.key);
            match it.get().or(it.sibling("tls_key").get()) {
                Some(_) => read_keys(it, &nqn, current, KeyKind::Chap)?,
                None => return Err(it.place().error(
                    "this [[host]] has no `key` and no `tls_key`",
                    "add a line such as key = \"DHHC-1:...\"",
                )),
            }
        },
        /// Its pre-shared keys. With any, it is served only over TLS.
        tls_key: Keys = {
            let current = known.get(nqn.as_str()).map_or(&[][..], |host| &host.tls_key);
            read_keys(it, &nqn, current, KeyKind::Tls)?
        },
        /// What the appliance proves itself with, if the host asks.
        controller_key: Option<auth::Key> = {
            let current = known.get(nqn.as_str()).and_then(|host| host.controller_key.as_ref());
            it.optional(|value| match key.is_empty() {
                true => Err(value.place.error("`controller_key` is of no use without `key`", "add `key`, or remove it")),
                false => read_key(value, current, KeyKind::Chap),
            })?
        },
        /// The hash function of the exchange.
        hash: Hash = it.or(Hash::default(), |value| value.choice(&Hash::ALL, Hash::name))?,
        /// The Diffie-Hellman group of the exchange.
        dh_group: Group = it.or(Group::default(), |value| value.choice(&Group::ALL, Group::name))?,
    }
}

table! {
    /// The `[management]` table.
    pub struct Management in "[management]", read(key, data: &Network, purpose: Purpose<'_>) {
        /// The TCP port number: never 0, nor that of a `[[port]]`.
        service: u16 = key.or(DEFAULT_SERVICE, Value::service)?,
        /// What each request must present.
        token: Token = read_token(key.required("\"WHAT `openssl rand -hex 16` PRINTS\"")?, purpose)?,
        /// What a request may present instead, if it reads the status, the metrics or the log.
        read_token: Option<Token> = key.optional(|it| read_second_token(it, &token, purpose))?,
        /// Whether the service speaks TLS.
        scheme["tls"]: Scheme = Scheme::with_tls(key.or(true, Value::boolean)?),
        /// What clients other than `pollux` are shown, in place of the token's certificate.
        certificate["certificate", "private_key"]: Option<Certificate> = certificate::read(key, purpose)?,
        /// A card or a VLAN of its own. It then does not answer on the data network.
        network: Option<Network> = key.optional(|it| crate::network::apart(it, data))?,
    }
}

/// How management is reached. It prints as in a URL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    /// With TLS.
    Https,
    /// In the clear, for a tunnel.
    Http,
}

impl Scheme {
    /// What this value of `tls` means.
    pub fn with_tls(tls: bool) -> Self {
        if tls { Self::Https } else { Self::Http }
    }
}

impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Https => "https",
            Self::Http => "http",
        })
    }
}

/// A host's keys of one kind. It has two for one use while one takes the other's place.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Keys(Vec<auth::Key>);

impl Deref for Keys {
    type Target = [auth::Key];

    fn deref(&self) -> &[auth::Key] {
        &self.0
    }
}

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

pub(crate) fn hosts(key: Key<'_>, purpose: Purpose<'_>) -> Result<Vec<Host>, Error> {
    let known = purpose.current().into_iter().flat_map(|it| &it.hosts);
    let known = known.map(|host| (host.nqn.as_str(), host)).collect();
    let mut nqns = Unique::default();
    let mut hosts = Vec::new();
    for table in key.tables(&Host::SCHEMA, MAX_HOSTS)? {
        let host = Host::read(table, &known)?;
        nqns.insert(host.nqn.clone(), table.key("nqn").place(), "host")?;
        hosts.push(host);
    }
    Ok(hosts)
}

/// In a list, [`UNCHANGED`] keeps the key that has the same place now.
fn read_keys(key: Key<'_>, nqn: &str, current: &[auth::Key], kind: KeyKind) -> Result<Keys, Error> {
    const CURE: &str = "write one key, or a list of two";
    let Some(value) = key.get() else {
        return Ok(Keys(Vec::new()));
    };
    let items = value.list("").unwrap_or_else(|_| [value].into());
    if !(1..=MAX_KEYS).contains(&items.len()) {
        return Err(value.invalid(format!("{CURE}, or up to {MAX_KEYS} exported TLS keys")));
    }
    if items.len() < current.len() && items.iter().any(|it| it.as_text() == Some(UNCHANGED)) {
        return Err(value.place.error(
            format!("the host has more keys now, and \"{UNCHANGED}\" does not say which one stays"),
            "write each key that is to stay",
        ));
    }
    let mut keys = Vec::<auth::Key>::new();
    for (place, item) in items.into_iter().enumerate() {
        let key = read_key(item, current.get(place), kind)?;
        let identity = key.identity();
        if identity.as_ref().is_some_and(|it| it.host != nqn) {
            let cause = "this key's identity names another host";
            return Err(item.place.error(cause, "move it to that host's [[host]]"));
        }
        if keys.iter().filter(|it| it.identity() == identity).count() == 2 {
            return Err(value.invalid(CURE));
        }
        keys.push(key);
    }
    Ok(Keys(keys))
}

fn read_key(
    value: Value<'_>,
    current: Option<&auth::Key>,
    kind: KeyKind,
) -> Result<auth::Key, Error> {
    match value.as_text() {
        Some(UNCHANGED) => keep(value, current),
        Some(text) => {
            auth::Key::parse(text, kind).map_err(|error| value.invalid(format!("{error}")))
        }
        None => Err(value.invalid(format!("write what `{}` prints, in quotes", kind.maker()))),
    }
}

pub(crate) fn management(
    value: Value<'_>,
    ports: &[Port],
    data: &Network,
    purpose: Purpose<'_>,
) -> Result<Management, Error> {
    let table = value.table(&Management::SCHEMA)?;
    let management = Management::read(table, data, purpose)?;
    let service = management.service;
    if ports.iter().any(|port| port.service == service) {
        return Err(table.key("service").place().error(
            format!("[management] and a [[port]] both have the port number {service}"),
            "change one of the two",
        ));
    }
    Ok(management)
}

fn read_token(value: Value<'_>, purpose: Purpose<'_>) -> Result<Token, Error> {
    let current = purpose.current().and_then(|it| it.management.as_ref());
    let token = read_any_token(value, current.map(|it| &it.token))?;
    if !matches!(purpose, Purpose::Boot) {
        let placed = |error: Error| value.place.error(error.cause, error.cure);
        token.check_length().map_err(placed)?;
    }
    Ok(token)
}

fn read_second_token(value: Value<'_>, main: &Token, purpose: Purpose<'_>) -> Result<Token, Error> {
    const CURE: &str = "set read_token to what `openssl rand -hex 16` prints";
    let current = purpose.current().and_then(|it| it.management.as_ref());
    let token = read_any_token(value, current.and_then(|it| it.read_token.as_ref()))?;
    (token.check_length()).map_err(|error| value.place.error(error.cause, CURE))?;
    if token == *main {
        let cause = "`read_token` is the same as `token`, so it would allow changes too";
        return Err(value.place.error(cause, CURE));
    }
    Ok(token)
}

fn read_any_token(value: Value<'_>, current: Option<&Token>) -> Result<Token, Error> {
    if value.as_text() == Some(UNCHANGED) {
        return keep(value, current);
    }
    let cure = format!(
        "write {MIN_TOKEN} to {MAX_TOKEN} printable ASCII characters without spaces, in quotes"
    );
    value.parsed(&cure, Token::parse)
}

pub(crate) fn keep<T: Clone>(value: Value<'_>, current: Option<&T>) -> Result<T, Error> {
    current.cloned().ok_or_else(|| {
        value.place.error(
            format!(
                "\"{UNCHANGED}\" keeps a running appliance's secret, and there is none to keep"
            ),
            "write the secret itself, which `pollux check` prints only with --show-secrets",
        )
    })
}

//! The routes, and who may use them.

use alloc::collections::BTreeMap;
use alloc::rc::Rc;
use alloc::string::String;
use core::time::Duration;

use percent_encoding::percent_decode_str;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::Platform;
use super::apply::{Changes, Options};
use super::http::{Head, Problem, Status};
use super::tls::Identity;
use super::wrong_tokens::WrongTokens;
use crate::config::{Config, MAX_FILE_SIZE, Management, Token, is_lvm_name};

const HTML: &str = "text/html; charset=utf-8";
const CSS: &str = "text/css; charset=utf-8";
const JS: &str = "text/javascript; charset=utf-8";

/// What each path is for. `docs/guide/openapi.json` describes them.
pub(super) const PATHS: [(&str, Route); 11] = [
    ("/api/v1/config", Route::Config),
    ("/api/v1/status", Route::Status),
    ("/api/v1/log", Route::Log(0)),
    ("/api/v1/reboot", Route::Reboot),
    ("/api/v1/volumes", Route::Volumes),
    ("/api/v1/firmware", Route::Upgrade(0, [0; 32])),
    ("/api/v1/rollback", Route::Rollback),
    ("/metrics", Route::Metrics),
    ("/", Route::Page(HTML, include_str!("page/index.html"))),
    (
        "/status.css",
        Route::Page(CSS, include_str!("page/status.css")),
    ),
    (
        "/status.js",
        Route::Page(JS, include_str!("page/status.js")),
    ),
];

pub(super) const UNAUTHORIZED: Problem = Status::Unauthorized.because(
    "the token is missing or wrong",
    "send `Authorization: Bearer TOKEN`, with the token of the running configuration",
);
pub(super) const NEEDS_TLS: Problem = Status::NeedsTls.because(
    "this port speaks HTTPS, and the request came as plain HTTP",
    "use https:// or a newer `pollux`, and change any token that was sent; \
     for a tunnel, set tls = false under [management]",
);
pub(super) const NO_RANDOM_SOURCE: Problem = Status::NeedsTls.because(
    "management cannot speak HTTPS, because the CPU gives no random numbers",
    "use a CPU with RDRAND, or set tls = false under [management] and use a tunnel",
);
const FORBIDDEN: Problem = Status::Forbidden.because(
    "the read token opens only the status, the metrics and the log",
    "use management.token",
);
const BAD_LOG_QUERY: Problem = Status::BadRequest.because(
    "the query has an unknown name or value",
    "use only from=NUMBER",
);
const BAD_VOLUME_QUERY: Problem = Status::BadRequest.because(
    "the query does not name one volume",
    "use only volume=GROUP/NAME",
);
const NOT_FOUND: Problem = Status::NotFound.because(
    "there is nothing at this path",
    "use /metrics, or config, status, log, volumes, firmware, rollback or reboot under /api/v1/",
);
const NEEDS_LENGTH: Problem = Status::NeedsLength.because(
    "the request does not give the file's length",
    "send the file with a Content-Length, and not in chunks",
);
const TOO_LARGE: Problem = Status::TooLarge.because(
    "the file is larger than 1MiB",
    "check that it is the configuration, or shorten it",
);
const BAD_QUERY: Problem = Status::BadRequest.because(
    "the query has an unknown name or value",
    "use only dry_run=true, force=true and no_save=true",
);

#[derive(Clone, Copy)]
pub(super) enum Route {
    /// A type and a content. It holds no data, and so needs no token.
    Page(&'static str, &'static str),
    Status,
    Metrics,
    /// From the line with this number on.
    Log(u64),
    Reboot,
    /// With the length and the SHA-256 of the firmware.
    Upgrade(usize, [u8; 32]),
    Rollback,
    Volumes,
    /// The query names it.
    DeleteVolume,
    Config,
    /// With the length of the file.
    Apply(usize, Options),
}

impl Route {
    /// Whether it may write to a drive, and so is refused during any other one that may.
    pub fn runs_alone(self) -> bool {
        matches!(
            self,
            Self::Apply(..)
                | Self::Volumes
                | Self::DeleteVolume
                | Self::Upgrade(..)
                | Self::Rollback
        )
    }

    pub fn of(head: &Head<'_>, keys: Option<&Management>) -> Result<Self, Problem> {
        let reads = matches!(head.method, "GET" | "HEAD");
        let found = PATHS.into_iter().find(|(path, _)| *path == head.path);
        let found = found.map(|(_, route)| route);
        if let Some(page @ Self::Page(..)) = found.filter(|_| reads && keys.is_some()) {
            return Ok(page);
        }
        let may_change = may_change(head, keys);
        let (keys, given) = keys.zip(head.bearer).ok_or(UNAUTHORIZED)?;
        let may_read = (keys.read_token.as_ref()).is_some_and(|it| is_right(it, given));
        if !(may_change || may_read) {
            return Err(UNAUTHORIZED);
        }
        let wrong_method = |allowed| {
            let cure = "use one of those in the Allow header";
            Err(Status::WrongMethod(allowed).because("this path does not take this method", cure))
        };
        match found.ok_or(NOT_FOUND)? {
            Self::Config | Self::Reboot | Self::Volumes | Self::Upgrade(..) | Self::Rollback
                if !may_change =>
            {
                Err(FORBIDDEN)
            }
            Self::Upgrade(..) if head.method != "PUT" => wrong_method("PUT"),
            Self::Upgrade(..) => {
                super::firmware::upgrade_route(head.length.ok_or(NEEDS_LENGTH)?, head.query)
            }
            Self::Volumes if head.method == "DELETE" => volume_in(head.query)
                .map(|_| Self::DeleteVolume)
                .ok_or(BAD_VOLUME_QUERY),
            Self::Volumes if !reads => wrong_method("DELETE, GET, HEAD"),
            Self::Reboot | Self::Rollback if head.method != "POST" => wrong_method("POST"),
            // It takes no options, so a `dry_run` must not pass unnoticed.
            Self::Reboot | Self::Rollback if !head.query.is_empty() => {
                Err(Status::BadRequest.because("a restart has no options", "remove the query"))
            }
            route @ (Self::Reboot | Self::Rollback) => Ok(route),
            Self::Log(_) if reads && !head.query.is_empty() => {
                let from = head.query.strip_prefix("from=").map(str::parse);
                from.and_then(Result::ok)
                    .map(Self::Log)
                    .ok_or(BAD_LOG_QUERY)
            }
            route if reads => Ok(route),
            Self::Config if head.method == "PUT" => match head.length.ok_or(NEEDS_LENGTH)? {
                length if length > MAX_FILE_SIZE as u64 => Err(TOO_LARGE),
                length => Ok(Self::Apply(length as usize, options(head.query)?)),
            },
            Self::Config => wrong_method("GET, HEAD, PUT"),
            _ => wrong_method("GET, HEAD"),
        }
    }
}

/// Whether the request has the token that opens everything.
pub(super) fn may_change(head: &Head<'_>, keys: Option<&Management>) -> bool {
    (keys.zip(head.bearer)).is_some_and(|(keys, given)| is_right(&keys.token, given))
}

/// Compares digests, so that the time does not tell how much of a guess or its length is right.
fn is_right(token: &Token, given: &[u8]) -> bool {
    let (expected, given) = (Sha256::digest(token.reveal()), Sha256::digest(given));
    expected.as_slice().ct_eq(given.as_slice()).into()
}

/// The group and the name in `volume=GROUP/NAME`.
pub(super) fn volume_in(query: &str) -> Option<(String, String)> {
    let path = percent_decode_str(query.strip_prefix("volume=")?)
        .decode_utf8()
        .ok()?;
    let (group, name) = path.split_once('/')?;
    (is_lvm_name(group) && is_lvm_name(name)).then(|| (group.into(), name.into()))
}

/// An unknown name is refused, lest a misspelt `dry_run` change anything.
fn options(query: &str) -> Result<Options, Problem> {
    let mut options = Options::default();
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        let (name, value) = pair.split_once('=').unwrap_or((pair, "true"));
        let option = match name {
            "dry_run" => &mut options.dry_run,
            "force" => &mut options.force,
            "no_save" => &mut options.no_save,
            _ => return Err(BAD_QUERY),
        };
        *option |= match value {
            "true" | "True" | "1" => true,
            "false" | "False" | "0" => false,
            _ => return Err(BAD_QUERY),
        };
    }
    Ok(options)
}

/// What outlasts a connection.
pub(super) struct Api<Q> {
    pub platform: Rc<dyn Platform>,
    pub changes: Changes<Q>,
    /// How many replies have had each status code.
    pub replies: BTreeMap<u16, u64>,
    pub wrong_tokens: WrongTokens,
    pub identity: Identity,
    /// When to begin the restart that a client has asked for.
    pub restart_at: Option<Duration>,
}

impl<Q> Api<Q> {
    pub fn new(config: &Config, boot_id: u128, platform: Rc<dyn Platform>) -> Self {
        Self {
            platform,
            changes: Changes::new(config, boot_id),
            replies: BTreeMap::new(),
            wrong_tokens: WrongTokens::default(),
            identity: Identity::default(),
            restart_at: None,
        }
    }
}

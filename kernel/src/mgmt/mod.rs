//! The management service: an HTTPS server on the control core. `docs/guide/management.md` is its manual.
//!
//! Nothing here waits. Each turn does a bounded piece of work, and a long reply is written a slice
//! at a time, straight from the appliance's state.

mod api;
mod apply;
mod connection;
mod difference;
mod facts;
mod firmware;
mod http;
mod json;
mod lasting;
mod log_page;
mod metrics;
mod reply;
mod revision;
mod server;
mod status;
mod stream;
mod tls;
mod volumes;
mod wrong_tokens;

use alloc::boxed::Box;
use alloc::rc::Rc;
use core::time::Duration;

pub(crate) use facts::{Appliance, CoreFacts, NamespaceFacts, Overview};
pub use log_page::LogLine;
pub use tls::{Authority, provider as tls_provider};

use crate::config::{Config, Scheme};
use crate::store::{Past, Saving};
use api::Api;
use drivers::{DriveQueue, Monitor};
use http::Problem;
use server::Server;

/// What management, NTP and syslog need from the machine, beyond [`Hardware`](crate::Hardware).
pub trait Platform {
    /// The bytes of memory that nothing uses.
    fn free_memory(&self) -> u64;
    /// Keeps this many bytes free for the heap, until the next call. Returns false, and keeps
    /// none, if there are not so many.
    fn set_aside(&self, bytes: usize) -> bool;
    /// The oldest line of the log that is still kept and has at least this number.
    fn log_line(&self, from: u64) -> Option<LogLine>;
    /// How many lines have been logged since the boot.
    fn log_length(&self) -> u64 {
        0
    }
    /// Starts a long computation where it holds up no host, if there is such a place. The last
    /// one has had its effect by then.
    fn run_aside(&self, work: Box<dyn FnOnce() + Send>) {
        work();
    }
    /// Whether it has random numbers that are fit for TLS and for authenticating hosts.
    fn has_random_source(&self) -> bool {
        true
    }
    /// The firmware's version.
    fn version(&self) -> &str {
        env!("CARGO_PKG_VERSION")
    }
    /// The time from 1970 to the boot, if it is known.
    fn boot_time(&self) -> Option<Duration> {
        None
    }
    /// Corrects that.
    fn set_boot_time(&self, _time: Duration) {}
    /// What the store knows of earlier runs.
    fn past(&self) -> Option<&Past> {
        None
    }
    /// What watches the drive with this [`description`](drivers::Drive::description).
    fn monitor(&self, _description: &str) -> Option<&Monitor> {
        None
    }
}

/// Stands in until the appliance is given a platform.
pub(crate) struct NoPlatform;

impl Platform for NoPlatform {
    fn free_memory(&self) -> u64 {
        0
    }

    fn set_aside(&self, _: usize) -> bool {
        true
    }

    fn log_line(&self, _: u64) -> Option<LogLine> {
        None
    }
}

pub(crate) struct Service<Q> {
    server: Server,
    api: Api<Q>,
    /// When to take a turn although the network has not run.
    due: Duration,
}

impl<Q: DriveQueue> Service<Q> {
    pub fn new(
        config: &Config,
        boot_id: u128,
        sockets: &mut smoltcp::iface::SocketSet<'static>,
    ) -> Self {
        Self {
            server: Server::new(sockets),
            api: Api::new(config, boot_id, Rc::new(NoPlatform)),
            due: Duration::ZERO,
        }
    }

    pub fn use_platform(&mut self, platform: Rc<dyn Platform>) {
        let Problem { cause, cure, .. } = api::NO_RANDOM_SOURCE;
        let config = self.api.changes.revision.config();
        let has_tls = (config.management.as_ref()).is_some_and(|it| it.scheme == Scheme::Https);
        if has_tls && !platform.has_random_source() {
            log::error!("{cause}: {cure}");
        }
        self.api.platform = platform;
    }

    pub fn save_to(&mut self, saving: Saving<Q>) {
        self.api.changes.lasting.save_to(saving);
        self.due = Duration::ZERO;
    }

    #[inline]
    pub fn is_due(&self, now: Duration) -> bool {
        now >= self.due
    }

    /// Whether a change has yet to be made or saved.
    pub fn is_changing(&self) -> bool {
        self.api.changes.is_under_way()
    }

    /// Whether a client has asked for a restart, and has had time to get its reply.
    pub fn wants_restart(&self, now: Duration) -> bool {
        self.api.restart_at.is_some_and(|at| now >= at)
    }

    /// Takes one bounded turn. Returns whether there was anything to do.
    pub fn step(&mut self, now: Duration, appliance: &mut dyn Appliance) -> bool {
        const DEADLINE_PERIOD: Duration = Duration::from_millis(100);
        let Api {
            changes,
            platform,
            wrong_tokens,
            ..
        } = &mut self.api;
        wrong_tokens.sum_up(now);
        let busy = changes.step(now, appliance, &**platform)
            | self.server.step(now, appliance, &mut self.api);
        self.due = if busy || self.api.changes.is_under_way() || self.server.awaits_adapter() {
            now
        } else if self.server.is_idle() && !self.api.changes.lasting.is_in_doubt() {
            self.api.wrong_tokens.due()
        } else {
            self.server.next_handshake().min(now + DEADLINE_PERIOD)
        };
        busy
    }
}

/// What tests and fuzzers need of the inside.
#[doc(hidden)]
pub mod testing {
    use super::api::PATHS;
    #[cfg(feature = "fuzz")]
    use {
        super::{api::Route, difference::Difference, http::Head, json::Json},
        crate::config::{Config, Management, Scheme, Token},
        alloc::string::String,
    };

    #[cfg(feature = "fuzz")]
    pub use super::tls::fuzz::TlsServer;

    /// The time in an NTP server's answer to a request with this nonce.
    pub fn ntp_time(bytes: &[u8], nonce: u64) -> Option<core::time::Duration> {
        crate::net::servers::server_time(bytes, nonce)
    }

    /// Every path that is served.
    pub fn paths() -> impl Iterator<Item = &'static str> {
        PATHS.into_iter().map(|(path, _)| path)
    }

    /// The size of a whole and valid head, and whether it gets more than the page.
    #[cfg(feature = "fuzz")]
    pub fn route(bytes: &[u8], token: &str) -> Option<(usize, bool)> {
        let head = Head::parse(bytes).ok()??;
        let keys = Token::parse(token).map(|token| Management {
            service: 8080,
            token,
            read_token: None,
            scheme: Scheme::Https,
            certificate: None,
            network: None,
        });
        let route = Route::of(&head, keys.as_ref());
        Some((head.size, !matches!(route, Err(_) | Ok(Route::Page(..)))))
    }

    /// The list of changes, as JSON.
    #[cfg(feature = "fuzz")]
    pub fn difference(old: &Config, new: &Config) -> String {
        let mut json = String::new();
        Difference::between(old, new).listed.write(&mut json);
        json
    }
}

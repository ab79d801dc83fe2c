//! TLS 1.3 for the management service, on rustls.
//!
//! Each token stands for a certificate [`Authority`]. The appliance's certificate comes from that
//! of `token`, and that of `read_token` vouches for the first. So the holder of either can verify
//! the appliance, and the holder of the read token can sign nothing that the other would trust.

mod authority;
#[cfg(feature = "fuzz")]
pub(super) mod fuzz;
mod identity;
mod session;
mod x509;

use alloc::sync::Arc;
use alloc::vec;

use rustls::crypto::CryptoProvider;
use rustls::crypto::ring::{cipher_suite, kx_group};
use rustls::pki_types::UnixTime;
use rustls::time_provider::TimeProvider;

pub use authority::Authority;
pub(super) use identity::Identity;
pub(super) use session::{HANDSHAKE, Session};

/// Every derived certificate has this name, for a client that cannot use the appliance's address.
const NAME: &str = "pollux.invalid";

/// The cipher suites and groups of management's TLS. P-384 is left out, because a stranger could
/// make each handshake several times as dear with it.
pub fn provider() -> Arc<CryptoProvider> {
    #[expect(
        deprecated,
        reason = "nothing else gives ring's keys and random numbers"
    )]
    let ring = rustls::crypto::ring::default_provider();
    Arc::new(CryptoProvider {
        cipher_suites: vec![
            cipher_suite::TLS13_AES_128_GCM_SHA256,
            cipher_suite::TLS13_AES_256_GCM_SHA384,
            cipher_suite::TLS13_CHACHA20_POLY1305_SHA256,
        ],
        kx_groups: vec![kx_group::X25519, kx_group::SECP256R1],
        ..ring
    })
}

/// rustls wants a calendar, and the appliance has none. It checks no certificate and gives no
/// ticket, so any date will do.
#[derive(Debug)]
struct FixedDate;

impl TimeProvider for FixedDate {
    fn current_time(&self) -> Option<UnixTime> {
        let date = core::time::Duration::from_secs(1_700_000_000);
        Some(UnixTime::since_unix_epoch(date))
    }
}

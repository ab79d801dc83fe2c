//! Verifying an appliance by the token, in the handshake and so before anything is sent.

use std::fmt::Write as _;

use anyhow::Result;
use base64ct::{Base64, Encoding};
use kernel::config::Token;
use kernel::mgmt::{Authority, tls_provider};
use rustls::{AlertDescription, CertificateError};
use ureq::Agent;
use ureq::config::{Config, ConfigBuilder};
use ureq::http::Uri;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::typestate::AgentScope;
use ureq::unversioned::resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{DefaultConnector, NextTimeout};

/// Requests name the appliance as the token does, so it verifies behind any NAT, tunnel or DNS name.
pub(super) struct Verifier {
    server_name: String,
    address: Address,
    tls: TlsConfig,
}

impl Verifier {
    /// `address` is a host and a port.
    pub fn new(token: &Token, address: &str) -> Result<Self> {
        let authority = Authority::of(token);
        let root = Certificate::from_der(&authority.certificate()).to_owned();
        let tls = TlsConfig::builder().root_certs(RootCerts::new_with_certs(&[root]));
        Ok(Self {
            server_name: authority.server_name().into(),
            address: Address(format!("https://{address}/").parse()?),
            tls: (tls.unversioned_rustls_crypto_provider(tls_provider())).build(),
        })
    }

    /// How each URL starts.
    pub fn origin(&self) -> String {
        format!("https://{}", self.server_name)
    }

    pub fn agent(&self, config: ConfigBuilder<AgentScope>) -> Agent {
        let config = config.tls_config(self.tls.clone()).build();
        Agent::with_parts(config, DefaultConnector::new(), self.address.clone())
    }
}

/// Where every connection goes, whatever its URL says.
#[derive(Clone, Debug)]
struct Address(Uri);

impl Resolver for Address {
    fn resolve(
        &self,
        _: &Uri,
        config: &Config,
        timeout: NextTimeout,
    ) -> Result<ResolvedSocketAddrs, ureq::Error> {
        DefaultResolver::default().resolve(&self.0, config, timeout)
    }
}

/// The certificate of the token's authority.
pub(super) fn pem(token: &Token) -> String {
    const BYTES_PER_LINE: usize = 48;
    let mut text = String::from("-----BEGIN CERTIFICATE-----\n");
    for line in Authority::of(token).certificate().chunks(BYTES_PER_LINE) {
        let _ = writeln!(text, "{}", Base64::encode_string(line));
    }
    text + "-----END CERTIFICATE-----\n"
}

/// What a failed handshake means, if that is what the error is.
pub(super) fn complaint(error: &ureq::Error, address: &str) -> Option<String> {
    use rustls::Error::{AlertReceived, InvalidCertificate, InvalidMessage};
    let error = match error {
        ureq::Error::Rustls(error) => error,
        ureq::Error::Io(error) => error.get_ref()?.downcast_ref()?,
        _ => return None,
    };
    Some(match error {
        InvalidCertificate(
            CertificateError::NotValidYet | CertificateError::NotValidYetContext { .. },
        ) => "this machine's clock is before the year 2000: set it".into(),
        InvalidCertificate(_) => format!(
            "{address} does not have this token, so nothing was sent: put the one that it has now \
             in POLLUX_TOKEN or --token-file; if that is the one, another machine is answering"
        ),
        InvalidMessage(rustls::InvalidMessage::InvalidContentType) => format!(
            "{address} does not speak TLS, so nothing was sent: if it has tls = false or older \
             firmware, and you trust the network, use --to http://{address}"
        ),
        AlertReceived(AlertDescription::InternalError) => format!(
            "{address} cannot make a TLS handshake, as on a CPU without RDRAND: see its console"
        ),
        _ => return None,
    })
}

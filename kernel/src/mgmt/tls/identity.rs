//! What the appliance shows in a handshake. It follows the configuration and the address.

use alloc::sync::Arc;
use core::net::IpAddr;

use rustls::server::{ClientHello, NoServerSessionStorage, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::{Error, ServerConfig};

use super::{Authority, FixedDate, NAME, provider};
use crate::config::{Certificate, Management, Token};

/// It is made when a client first needs it, so that it delays no boot.
#[derive(Default)]
pub(crate) struct Identity {
    main: Option<(Token, Authority)>,
    reader: Option<(Token, Authority)>,
    /// For IPv4 and for IPv6.
    served: [Option<Served>; 2],
}

struct Served {
    address: IpAddr,
    brought: Option<Certificate>,
    config: Arc<ServerConfig>,
}

impl Identity {
    /// The settings for a handshake. If they are out of date, it does one turn's part of the work
    /// and gives `None`.
    pub fn prepare(
        &mut self,
        management: &Management,
        address: IpAddr,
    ) -> Result<Option<Arc<ServerConfig>>, Error> {
        for (slot, token) in [
            (&mut self.main, Some(&management.token)),
            (&mut self.reader, management.read_token.as_ref()),
        ] {
            if slot.as_ref().map(|(of, _)| of) != token {
                *slot = token.map(|token| (token.clone(), Authority::of(token)));
                self.served = [None, None];
                return Ok(None);
            }
        }
        let brought = &management.certificate;
        let served = &mut self.served[usize::from(address.is_ipv6())];
        match (&*served, &self.main) {
            (Some(served), _) if served.address == address && served.brought == *brought => {
                return Ok(Some(served.config.clone()));
            }
            (_, Some((_, main))) => {
                let mut derived = main.issue(address)?;
                let reader = self.reader.iter();
                (derived.cert).extend(reader.map(|(_, reader)| reader.vouch_for(main)));
                *served = Some(Served {
                    address,
                    brought: brought.clone(),
                    config: server_config(derived, brought.as_ref())?,
                });
            }
            (_, None) => {}
        }
        Ok(None)
    }

    /// Whether a ClientHello asks for the name that follows from one of the tokens.
    pub fn expects(&self, hello: &[u8]) -> bool {
        let mut authorities = self.main.iter().chain(&self.reader);
        authorities.any(|(_, authority)| authority.is_named_in(hello))
    }
}

fn server_config(
    derived: CertifiedKey,
    brought: Option<&Certificate>,
) -> Result<Arc<ServerConfig>, Error> {
    let brought = brought.and_then(|it| {
        let complain = |fault: &&str| {
            log::error!("management: `private_key` {fault}, so `certificate` is not used");
        };
        it.load().inspect_err(complain).ok()
    });
    let mut config = ServerConfig::builder_with_details(provider(), Arc::new(FixedDate))
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(Certificates {
            derived: derived.into(),
            brought: brought.map(Arc::new),
        }));
    // Nothing of a client is kept after its connection.
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    Ok(config.into())
}

#[derive(Debug)]
struct Certificates {
    derived: Arc<CertifiedKey>,
    brought: Option<Arc<CertifiedKey>>,
}

impl ResolvesServerCert for Certificates {
    /// `pollux` verifies by the token, whatever the operator has brought.
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let wants_derived = hello.server_name().is_some_and(|it| it.ends_with(NAME));
        let brought = self.brought.as_ref().filter(|_| !wants_derived);
        Some(brought.unwrap_or(&self.derived).clone())
    }
}

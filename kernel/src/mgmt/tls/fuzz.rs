//! A session without a socket, for the fuzzer.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::mem::take;

use rustls::ServerConfig;

use super::{Identity, Session};
use crate::config::Management;

/// The appliance's end of TLS.
pub struct TlsServer {
    identity: Identity,
    config: Option<Arc<ServerConfig>>,
}

impl TlsServer {
    /// With the certificate that `management` gives.
    pub fn new(management: &Management) -> Self {
        let mut identity = Identity::default();
        let prepare = |_| identity.prepare(management, [192, 0, 2, 10].into()).ok()?;
        let config = (0..4).find_map(prepare);
        Self { identity, config }
    }

    /// Feeds a session as a connection would. `client` is given what the session has sent, and
    /// gives the next bytes. Returns the plaintext, and the most that the buffers took.
    pub fn converse(&self, mut client: impl FnMut(&[u8]) -> Option<Vec<u8>>) -> (Vec<u8>, usize) {
        let (mut session, mut heard, mut most) = (Session::default(), Vec::new(), 0);
        while let Some(bytes) = client(&take(&mut session.outgoing)) {
            let mut rest = &bytes[..];
            while !rest.is_empty() && !session.has_ended() {
                rest = &rest[session.gather(rest)..];
                most = most.max(session.footprint());
                match session.record() {
                    Some(record) if !session.has_keys() => {
                        self.identity.expects(record);
                        session.greet(self.config.clone());
                    }
                    _ => session.open_record(),
                }
                most = most.max(session.footprint());
                heard.extend(take(&mut session.plaintext));
            }
        }
        session.send(&heard);
        session.close();
        (heard, most)
    }
}

//! A rustls client on the lab's link, which verifies the appliance.

use std::cell::{Cell, RefCell};
use std::io::{Read, Write};
use std::sync::{Arc, LazyLock};

use kernel::config::Token;
use kernel::mgmt::{Authority, tls_provider};
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, ClientConnection, RootCertStore};

use super::*;

/// Every token that these tests give an appliance, so that one client can follow a change.
static TRUSTED: LazyLock<Vec<CertificateDer>> = LazyLock::new(|| {
    let tokens = [TOKEN, "short", "s3cret-token-that-is-next"];
    tokens.map(|token| authority(token).certificate()).into()
});

pub fn authority(token: &str) -> Authority {
    Authority::of(&Token::parse(token).unwrap())
}

pub struct Client<'a> {
    pub tcp: TcpClient<'a>,
    pub config: ClientConfig,
    pub name: ServerName<'static>,
}

impl<'a> Client<'a> {
    /// Like curl, it checks the certificate against the address.
    pub fn new(lab: &'a Lab, number: u8) -> Self {
        Self::trusting(lab, number, &TRUSTED, &TARGET.ip().to_string())
    }

    /// Like `pollux`, it knows nothing but a token.
    pub fn with_token(lab: &'a Lab, number: u8, token: &str) -> Self {
        let authority = authority(token);
        let name = authority.server_name();
        Self::trusting(lab, number, &[authority.certificate()], name)
    }

    pub fn trusting(lab: &'a Lab, number: u8, roots: &[CertificateDer], name: &str) -> Self {
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(roots.iter().cloned());
        let builder = ClientConfig::builder_with_provider(tls_provider());
        let builder = builder.with_safe_default_protocol_versions().unwrap();
        Self {
            tcp: TcpClient::new(lab, number),
            config: builder.with_root_certificates(store).with_no_client_auth(),
            name: String::from(name).try_into().unwrap(),
        }
    }

    /// Opens a connection, and sends nothing yet.
    pub fn open(&self, service: u16) -> Option<Stream<'a>> {
        let tls = ClientConnection::new(Arc::new(self.config.clone()), self.name.clone());
        let mut tls = tls.unwrap();
        tls.set_buffer_limit(None);
        Some(Stream {
            tcp: self.tcp.connect(service)?,
            tls: tls.into(),
            plaintext: RefCell::default(),
            has_close_notify: false.into(),
        })
    }

    #[track_caller]
    pub fn connect(&self, service: u16) -> Option<Stream<'a>> {
        let stream = self.open(service)?;
        stream.shake_hands().unwrap();
        Some(stream)
    }

    /// The chain that the appliance shows, if it verifies.
    pub fn verify(&self) -> Result<Vec<CertificateDer<'static>>, rustls::Error> {
        let stream = self.open(PORT).unwrap();
        stream.shake_hands()?;
        Ok(stream.tls.borrow().peer_certificates().unwrap().into())
    }
}

pub struct Stream<'a> {
    pub tcp: TcpStream<'a>,
    tls: RefCell<ClientConnection>,
    plaintext: RefCell<Vec<u8>>,
    pub has_close_notify: Cell<bool>,
}

impl Stream<'_> {
    #[track_caller]
    pub fn shake_hands(&self) -> Result<(), rustls::Error> {
        self.tcp.send(&self.seal(b""));
        while self.tls.borrow().is_handshaking() {
            let bytes = self.tcp.receive_until(|bytes| !bytes.is_empty());
            assert!(!bytes.is_empty(), "the appliance has hung up");
            self.open(&bytes)?;
            self.tcp.send(&self.seal(b""));
        }
        Ok(())
    }

    /// Gives the records for `bytes`, after any that the handshake has to send.
    pub fn seal(&self, bytes: &[u8]) -> Vec<u8> {
        let (mut tls, mut records) = (self.tls.borrow_mut(), Vec::new());
        tls.writer().write_all(bytes).unwrap();
        while tls.wants_write() {
            tls.write_tls(&mut records).unwrap();
        }
        records
    }

    pub fn open(&self, mut records: &[u8]) -> Result<(), rustls::Error> {
        let mut tls = self.tls.borrow_mut();
        while !records.is_empty() {
            assert_ne!(
                tls.read_tls(&mut records).unwrap(),
                0,
                "bytes after the end"
            );
            tls.process_new_packets()?;
            let end = tls.reader().read_to_end(&mut self.plaintext.borrow_mut());
            self.has_close_notify.set(end.is_ok());
        }
        Ok(())
    }

    pub fn send(&self, bytes: &[u8]) -> bool {
        self.tcp.send(&self.seal(bytes))
    }

    pub fn receive(&self) -> Vec<u8> {
        self.open(&self.tcp.receive()).unwrap();
        self.plaintext.take()
    }

    #[track_caller]
    pub fn receive_until(&self, enough: impl Fn(&[u8]) -> bool) -> Vec<u8> {
        while !enough(&self.plaintext.borrow()) {
            match &self.tcp.receive_until(|bytes| !bytes.is_empty())[..] {
                [] => break,
                records => self.open(records).unwrap(),
            }
        }
        self.plaintext.take()
    }

    #[track_caller]
    pub fn receive_to_end(&self) -> Vec<u8> {
        self.receive_until(|_| false)
    }

    pub fn has_ended(&self) -> bool {
        self.tcp.has_ended()
    }

    /// Says that it will send no more, and goes on receiving.
    pub fn close(&self) {
        self.tls.borrow_mut().send_close_notify();
        self.send(b"");
        self.tcp.close();
    }

    pub fn abort(&self) {
        self.tcp.abort();
    }
}

//! A client for tests. It shares the server's arithmetic, so other programs must judge that.

use alloc::vec::Vec;

use ring::agreement::{EphemeralPrivateKey, UnparsedPublicKey, agree_ephemeral};
use ring::rand::SystemRandom;

use crate::handshake::GROUPS;
use crate::hello::read_tagged;
use crate::record::{Cipher, HEADER_SIZE};
use crate::schedule::{Secret, Suite};
use crate::wire::{self, Reader, content, extension, handshake_message, message, tagged, vector};
use crate::{Framer, MAX_PLAINTEXT, MAX_RECORD, Session};

/// A client that has made its ClientHello.
pub struct Client {
    early: Secret,
    private: EphemeralPrivateKey,
    /// The message, with its header.
    pub hello: Vec<u8>,
}

impl Client {
    /// Offers one key, and a share for X25519.
    pub fn new(identity: &[u8], key: &[u8]) -> Self {
        let early = Secret::early(Suite::for_key(key).unwrap(), key);
        let (group, algorithm) = GROUPS[0];
        let private = EphemeralPrivateKey::generate(algorithm, &SystemRandom::new()).unwrap();
        let share = tagged(group, private.compute_public_key().unwrap().as_ref());
        let identities = vector(2, &[&*vector(2, identity), &[0; 4]].concat());
        let binders = vector(2, &vector(1, key));
        let extensions = [
            tagged(extension::SUPPORTED_VERSIONS, &vector(1, &wire::TLS_1_3)),
            tagged(
                extension::SUPPORTED_GROUPS,
                &vector(2, &group.to_be_bytes()),
            ),
            tagged(extension::KEY_SHARE, &vector(2, &share)),
            tagged(extension::PSK_MODES, &[1, wire::PSK_WITH_KEY_EXCHANGE]),
            tagged(
                extension::PRE_SHARED_KEY,
                &[&*identities, &binders].concat(),
            ),
        ];
        let (suites, extensions) = (vector(2, &early.suite.id()), extensions.concat());
        let body: [&[u8]; _] = [&[3; 34], &[0], &suites, &[1, 0], &vector(2, &extensions)];
        let mut hello = handshake_message(message::CLIENT_HELLO, &body.concat());
        let binder =
            (early.derive("ext binder", &[])).finished(&hello[..hello.len() - binders.len()]);
        hello.splice(hello.len() - key.len().., binder.as_ref().iter().copied());
        Self {
            early,
            private,
            hello,
        }
    }

    /// Takes the server's whole answer. Gives the session, and the Finished in records of at most
    /// `fragment` bytes.
    pub fn finish(self, answer: &[u8], fragment: usize) -> (Session, Vec<u8>) {
        let mut records = split(answer).0.into_iter();
        let mut greeted = self.greet(&records.next().unwrap());
        records
            .find_map(|mut it| greeted.take(&mut it, fragment))
            .unwrap()
    }

    /// Takes the record of the ServerHello.
    pub fn greet(self, hello: &[u8]) -> Greeted {
        let mut extensions = Reader(&hello[HEADER_SIZE + 42..]);
        let extensions = Reader(extensions.vector(2).unwrap())
            .all(read_tagged)
            .unwrap();
        let share = extensions.iter().find(|it| it.0 == extension::KEY_SHARE);
        let share = UnparsedPublicKey::new(GROUPS[0].1, &share.unwrap().1[4..]);
        let agreed = agree_ephemeral(self.private, &share, <[u8]>::to_vec).unwrap();
        let secret = self.early.mixed_with(&agreed);
        let transcript = [&self.hello, &hello[HEADER_SIZE..]].concat();
        Greeted {
            writer: Cipher::new(secret.derive("c hs traffic", &transcript)),
            reader: Cipher::new(secret.derive("s hs traffic", &transcript)),
            secret,
            transcript,
        }
    }
}

/// A client that waits for the server's Finished. It does not check that.
pub struct Greeted {
    secret: Secret,
    transcript: Vec<u8>,
    reader: Cipher,
    writer: Cipher,
}

impl Greeted {
    /// Takes a record. After the last one it gives what [`Client::finish`] does.
    pub fn take(&mut self, record: &mut [u8], fragment: usize) -> Option<(Session, Vec<u8>)> {
        let Self {
            secret,
            transcript,
            reader,
            writer,
        } = self;
        if record[0] == content::CHANGE_CIPHER_SPEC {
            return None;
        }
        transcript.extend(reader.open(record).unwrap().1);
        let proof = writer.secret().finished(transcript);
        let finished = handshake_message(message::FINISHED, proof.as_ref());
        transcript[transcript.len() - finished.len()..]
            .starts_with(&finished[..4])
            .then(|| {
                let records = (finished.chunks(fragment))
                    .flat_map(|it| writer.sealed(content::HANDSHAKE, it));
                let [theirs, ours] = ["s ap traffic", "c ap traffic"]
                    .map(|it| secret.master().derive(it, transcript));
                (Session::new(theirs, ours), records.collect())
            })
    }
}

/// A handshake message in unprotected records of at most `fragment` bytes.
pub fn records(message: &[u8], fragment: usize) -> Vec<u8> {
    let record = |part| crate::record::plain(content::HANDSHAKE, part);
    message.chunks(fragment).flat_map(record).collect()
}

/// The whole records at the start of `bytes`, and how many bytes they take.
pub fn split(mut bytes: &[u8]) -> (Vec<Vec<u8>>, usize) {
    let (mut framer, mut buffer) = (Framer::default(), [0; MAX_RECORD]);
    let records = Vec::from_iter(core::iter::from_fn(|| {
        let length = framer.gather(&mut bytes, &mut buffer).ok()??;
        Some(buffer[..length].to_vec())
    }));
    let length = records.iter().map(Vec::len).sum();
    (records, length)
}

impl Session {
    /// `data` in records of at most `fragment` bytes.
    pub fn protect(&mut self, data: &[u8], fragment: usize) -> Vec<u8> {
        let parts = data.chunks(fragment.min(MAX_PLAINTEXT));
        Vec::from_iter(parts.map(|it| self.forge(content::APPLICATION_DATA, it))).concat()
    }

    /// One record with any content.
    pub fn forge(&mut self, kind: u8, content: &[u8]) -> Vec<u8> {
        self.writer.sealed(kind, content)
    }

    /// A KeyUpdate that asks for one in return.
    pub fn ask_for_update(&mut self) -> Vec<u8> {
        let record = self.forge(content::HANDSHAKE, &[message::KEY_UPDATE, 0, 0, 1, 1]);
        self.writer.update();
        record
    }
}

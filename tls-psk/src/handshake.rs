//! The server's side of the handshake (sections 2.2 and 4).

use alloc::boxed::Box;
use alloc::vec::Vec;

use ring::agreement::{self, Algorithm, EphemeralPrivateKey, UnparsedPublicKey};
use ring::digest::{SHA256, digest};
use ring::rand::{SecureRandom, SystemRandom};

use crate::hello::ClientHello;
use crate::record::{Cipher, HEADER_SIZE, MAX_PLAINTEXT, plain};
use crate::schedule::{Secret, Suite};
use crate::wire::{Fragments, content, extension, handshake_message, message, tagged};
use crate::{Error, Session};

/// Several times what a client needs, even with a post-quantum share beside ours.
const MAX_MESSAGE: usize = 8 << 10;
/// Each identity costs the server some hashing, before the client has proved anything.
const MAX_IDENTITIES: usize = 4;
/// The cheapest first.
pub(crate) static GROUPS: [(u16, &Algorithm); 3] = [
    (0x1d, &agreement::X25519),
    (0x17, &agreement::ECDH_P256),
    (0x18, &agreement::ECDH_P384),
];

/// Where a record has left a handshake. `T` is the caller's name for a key.
pub enum Progress<T> {
    /// It needs another record.
    Waiting,
    /// A ClientHello is whole. Call [`Handshake::answer`] before taking another record.
    Hello,
    /// The client has proved that it has this key.
    Done(Box<Session>, T),
}

/// What a HelloRetryRequest has settled.
struct Retry {
    transcript: Vec<u8>,
    suite: Suite,
    group: u16,
}

/// The server has sent its Finished.
struct Answered<T> {
    reader: Cipher,
    transcript: Vec<u8>,
    session: Box<Session>,
    key: T,
}

/// One connection, until its client has proved itself.
pub struct Handshake<T> {
    fragments: Fragments,
    hello: Option<Vec<u8>>,
    retry: Option<Retry>,
    answered: Option<Box<Answered<T>>>,
    /// Whether the client may still send its one change_cipher_spec (appendix D.4).
    expects_filler: bool,
}

impl<T> Default for Handshake<T> {
    fn default() -> Self {
        Self {
            fragments: Fragments::default(),
            hello: None,
            retry: None,
            answered: None,
            expects_filler: false,
        }
    }
}

impl<T> Handshake<T> {
    /// Takes a whole record. It costs little.
    pub fn take(&mut self, record: &mut [u8]) -> Result<Progress<T>, Error> {
        let (kind, body) = match (&mut self.answered, record.first()) {
            (Some(it), Some(&content::APPLICATION_DATA)) => match it.reader.open(record)? {
                (content::CHANGE_CIPHER_SPEC, _) => return Err(Error::Unexpected),
                opened => opened,
            },
            (Some(_), Some(&content::HANDSHAKE)) | (_, None) => return Err(Error::Unexpected),
            (_, Some(&kind)) => (kind, record.get(HEADER_SIZE..).unwrap_or_default()),
        };
        match kind {
            _ if body.len() > MAX_PLAINTEXT => return Err(Error::TooLong),
            content::ALERT => return Err(Error::of_alert(body)),
            content::HANDSHAKE if self.hello.is_none() => {}
            content::CHANGE_CIPHER_SPEC
                if body == [1] && self.expects_filler && self.fragments.is_empty() =>
            {
                self.expects_filler = false;
                return Ok(Progress::Waiting);
            }
            _ => return Err(Error::Unexpected),
        }
        let expected = match self.answered {
            None => message::CLIENT_HELLO,
            Some(_) => message::FINISHED,
        };
        let Some(message) = self.fragments.add(body, expected, MAX_MESSAGE)? else {
            return Ok(Progress::Waiting);
        };
        let is_proof = |it: &mut Box<Answered<T>>| {
            (it.reader.secret()).is_finished_by(&it.transcript, &message[4..])
        };
        match self.answered.take_if(is_proof) {
            Some(it) => Ok(Progress::Done(it.session, it.key)),
            None if self.answered.is_some() => Err(Error::WrongKey),
            None => {
                self.hello = Some(message);
                Ok(Progress::Hello)
            }
        }
    }

    /// Answers the ClientHello, which is the costly step, and gives the records to send.
    ///
    /// `keys` gives each key that an identity may stand for, with the caller's name for it. A key of
    /// 32 bytes goes with SHA-256, and one of 48 with SHA-384.
    pub fn answer(
        &mut self,
        keys: impl FnMut(&[u8]) -> Vec<(Vec<u8>, T)>,
    ) -> Result<Vec<u8>, Error> {
        let message = self.hello.take().ok_or(Error::Unexpected)?;
        let hello = ClientHello::parse(&message)?;
        let retry = self.retry.take();
        let earlier = retry.as_ref().map_or(&[][..], |it| &it.transcript);
        let (index, early, key) = choose_key(&hello, earlier, keys)?;
        let suite = early.suite;
        let shared = GROUPS.iter().find_map(|it| Some((it, hello.share(it.0)?)));
        let settled = shared.map(|(group, _)| (suite, group.0));
        if (retry.as_ref()).is_some_and(|it| Some((it.suite, it.group)) != settled) {
            return Err(Error::Illegal);
        }
        self.expects_filler |= retry.is_none();
        // A client with a session id wants the handshake to look like TLS 1.2's.
        let filler = match retry.is_none() && !hello.session_id.is_empty() {
            true => plain(content::CHANGE_CIPHER_SPEC, &[1]),
            false => Vec::new(),
        };
        let Some((&(group, algorithm), share)) = shared else {
            return Ok([self.ask_for_share(&hello, &message, suite)?, filler].concat());
        };

        let (random, ours, agreed) = exchange(algorithm, share)?;
        let extensions = [
            tagged(extension::KEY_SHARE, &tagged(group, &ours)),
            tagged(extension::PRE_SHARED_KEY, &index.to_be_bytes()),
        ];
        let answer = hello.answer(&random, suite, &extensions.concat());
        let mut transcript = [earlier, &message, &answer].concat();
        let secret = early.mixed_with(&agreed);
        let reader = Cipher::new(secret.derive("c hs traffic", &transcript));
        let mut writer = Cipher::new(secret.derive("s hs traffic", &transcript));
        let flight = transcript.len();
        transcript.extend(handshake_message(message::ENCRYPTED_EXTENSIONS, &[0, 0]));
        let proof = writer.secret().finished(&transcript);
        transcript.extend(handshake_message(message::FINISHED, proof.as_ref()));
        let flight = writer.sealed(content::HANDSHAKE, &transcript[flight..]);
        let master = secret.master();
        let session = Box::new(Session::new(
            master.derive("c ap traffic", &transcript),
            master.derive("s ap traffic", &transcript),
        ));
        self.answered = Some(Box::new(Answered {
            reader,
            transcript,
            session,
            key,
        }));
        Ok([plain(content::HANDSHAKE, &answer), filler, flight].concat())
    }

    /// Sections 4.1.4 and 4.4.1.
    fn ask_for_share(
        &mut self,
        hello: &ClientHello<'_>,
        message: &[u8],
        suite: Suite,
    ) -> Result<Vec<u8>, Error> {
        let group = GROUPS.iter().find(|it| hello.offers_group(it.0));
        let &(group, _) = group.ok_or(Error::NoGroup)?;
        let wanted = tagged(extension::KEY_SHARE, &group.to_be_bytes());
        let random = digest(&SHA256, b"HelloRetryRequest");
        let request = hello.answer(random.as_ref(), suite, &wanted);
        let hash = digest(suite.hash(), message);
        let mut transcript = handshake_message(message::MESSAGE_HASH, hash.as_ref());
        transcript.extend(&request);
        self.retry = Some(Retry {
            transcript,
            suite,
            group,
        });
        Ok(plain(content::HANDSHAKE, &request))
    }

    /// The record, if any, that tells the client of the `error`.
    pub fn alert(&mut self, error: Error) -> Vec<u8> {
        match (&mut self.answered, error.alert()) {
            (Some(answered), _) => answered.session.alert(error),
            (None, Some(description)) => plain(content::ALERT, &[2, description]),
            (None, None) => Vec::new(),
        }
    }
}

/// The first identity whose binder one of our keys explains (section 4.2.11): its index, the early
/// secret, and the key's name.
fn choose_key<T>(
    hello: &ClientHello<'_>,
    earlier: &[u8],
    mut keys: impl FnMut(&[u8]) -> Vec<(Vec<u8>, T)>,
) -> Result<(u16, Secret, T), Error> {
    let (transcript, mut failure) = ([earlier, hello.bound].concat(), Error::UnknownIdentity);
    for (&(identity, binder), index) in hello.offers.iter().take(MAX_IDENTITIES).zip(0..) {
        for (key, name) in keys(identity) {
            let Some(suite) = Suite::for_key(&key) else {
                continue;
            };
            let early = Secret::early(suite, &key);
            let is_bound = (early.derive("ext binder", &[])).is_finished_by(&transcript, binder);
            match (is_bound, hello.offers_suite(suite)) {
                (true, true) => return Ok((index, early, name)),
                (true, false) => return Err(Error::NoSuite),
                (false, _) => failure = Error::WrongKey,
            }
        }
    }
    Err(failure)
}

/// The server's random value, its share, and the secret that both sides then have.
type Exchanged = ([u8; 32], Vec<u8>, Vec<u8>);

fn exchange(algorithm: &'static Algorithm, theirs: &[u8]) -> Result<Exchanged, Error> {
    let (source, mut random) = (SystemRandom::new(), [0; 32]);
    let private = (source.fill(&mut random))
        .and_then(|()| EphemeralPrivateKey::generate(algorithm, &source))
        .map_err(|_| Error::NoRandom)?;
    let ours = private.compute_public_key().map_err(|_| Error::NoRandom)?;
    let theirs = UnparsedPublicKey::new(algorithm, theirs);
    let agreed = agreement::agree_ephemeral(private, &theirs, <[u8]>::to_vec);
    let agreed = agreed.map_err(|_| Error::Illegal)?;
    Ok((random, ours.as_ref().into(), agreed))
}

//! The server against clients that keep and break the rules. OpenSSL and Linux judge it in the lab.

use tls_psk::testing::{Client, records, split};
use tls_psk::{Error, Framer, HEADER_SIZE, Handshake, MAX_RECORD, OVERHEAD, Progress, Session};

const KEY: [u8; 32] = [7; 32];
const LONG_KEY: [u8; 48] = [9; 48];

struct Server {
    framer: Framer,
    buffer: Vec<u8>,
    handshake: Handshake<usize>,
    session: Option<(Box<Session>, usize)>,
    data: Vec<u8>,
}

impl Server {
    fn new() -> Self {
        Self {
            framer: Framer::default(),
            buffer: vec![0; MAX_RECORD],
            handshake: Handshake::default(),
            session: None,
            data: Vec::new(),
        }
    }

    fn hear(&mut self, mut bytes: &[u8]) -> Result<Vec<u8>, Error> {
        let keys = |identity: &[u8]| match identity {
            b"known" => vec![(vec![1; 32], 0), (KEY.into(), 1), (LONG_KEY.into(), 2)],
            _ => Vec::new(),
        };
        let mut answer = Vec::new();
        while let Some(length) = self.framer.gather(&mut bytes, &mut self.buffer)? {
            let record = &mut self.buffer[..length];
            if let Some((session, _)) = &mut self.session {
                let length = session.open(record)?;
                self.data.extend(&record[HEADER_SIZE..][..length]);
                continue;
            }
            match self.handshake.take(record)? {
                Progress::Waiting => {}
                Progress::Hello => answer.extend(self.handshake.answer(keys)?),
                Progress::Done(session, key) => self.session = Some((session, key)),
            }
        }
        Ok(answer)
    }

    /// With the client's session, and the Finished that it has yet to send.
    fn answered() -> (Self, Session, Vec<u8>) {
        let (mut server, client) = (Self::new(), Client::new(b"known", &KEY));
        let answer = server.hear(&records(&client.hello, 1000)).unwrap();
        let (session, finished) = client.finish(&answer, 1000);
        (server, session, finished)
    }

    fn connected() -> (Self, Session) {
        let (mut server, session, finished) = Self::answered();
        server.hear(&finished).unwrap();
        (server, session)
    }
}

#[test]
fn messages_and_records_may_be_cut_anywhere() {
    for seed in 0..40 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (key, name) = [(&KEY[..], 1), (&LONG_KEY, 2)][seed as usize % 2];
        let (mut server, client) = (Server::new(), Client::new(b"known", key));
        let (fragment, segment) = (rng.usize(1..60), rng.usize(1..300));
        let mut send = |bytes: &[u8]| {
            let answers = bytes.chunks(segment).map(|it| server.hear(it).unwrap());
            answers.flatten().collect::<Vec<_>>()
        };
        let answer = send(&records(&client.hello, fragment));
        let (mut session, finished) = client.finish(&answer, fragment);
        let data = Vec::from_iter((0..40_000).map(|_| rng.u8(..2)));
        send(&[finished, session.protect(&data, rng.usize(1..30_000))].concat());
        assert_eq!((server.data, server.session.unwrap().1), (data, name));
    }
}

#[test]
fn a_stranger_cannot_tell_an_unknown_identity_from_a_wrong_key() {
    let attempt = |identity: &[u8], key| {
        let mut server = Server::new();
        let hello = records(&Client::new(identity, key).hello, 1000);
        let error = server.hear(&hello).unwrap_err();
        (error, server.handshake.alert(error))
    };
    let (unknown, wrong) = (attempt(b"other", &KEY), attempt(b"known", &[8; 32]));
    assert_eq!(
        (unknown.0, wrong.0),
        (Error::UnknownIdentity, Error::WrongKey)
    );
    assert_eq!(unknown.1, wrong.1);
}

#[test]
fn no_byte_of_a_handshake_can_be_changed() {
    let hello = Client::new(b"known", &KEY).hello;
    for index in 0..hello.len() {
        let mut changed = hello.clone();
        changed[index] ^= 1;
        let answer = Server::new().hear(&records(&changed, 1000));
        assert_eq!(answer.unwrap_or_default(), [], "{index}");
    }
    for index in 0..4 + KEY.len() + OVERHEAD {
        let (mut server, _, mut finished) = Server::answered();
        finished[index] ^= 1;
        server.hear(&finished).ok();
        assert!(server.session.is_none(), "{index}");
    }
}

#[test]
fn repeated_and_reordered_messages_are_refused() {
    let (mut server, _, _) = Server::answered();
    let hello = Client::new(b"known", &KEY).hello;
    assert_eq!(server.hear(&records(&hello, 1000)), Err(Error::Unexpected));
    let twice = records(&hello.repeat(2), 1000);
    assert_eq!(Server::new().hear(&twice), Err(Error::Unexpected));

    let (mut server, mut session, finished) = Server::answered();
    assert_eq!(Server::new().hear(&finished), Err(Error::Unexpected));
    assert_eq!(Server::answered().0.hear(&finished), Err(Error::BadRecord));
    assert_eq!(
        server.hear(&session.protect(b"early", 9)),
        Err(Error::BadRecord)
    );

    let filler = [20, 3, 3, 0, 1, 1];
    assert_eq!(Server::new().hear(&filler), Err(Error::Unexpected));
    assert_eq!(Server::connected().0.hear(&filler), Err(Error::Unexpected));
    let (mut server, ..) = Server::answered();
    assert_eq!(server.hear(&filler), Ok(Vec::new()));
    assert_eq!(server.hear(&filler), Err(Error::Unexpected));

    for order in [[0, 0], [1, 0]] {
        let (mut server, mut session) = Server::connected();
        let (sent, _) = split(&session.protect(b"ab", 1));
        let bytes = order.map(|index| &*sent[index]).concat();
        assert_eq!(server.hear(&bytes), Err(Error::BadRecord));
        assert!(b"a".starts_with(&server.data));
    }
}

#[test]
fn what_is_too_long_is_refused_at_its_header() {
    assert_eq!(
        Server::new().hear(&[22, 3, 1, 0x41, 1]),
        Err(Error::TooLong)
    );
    let message = records(&[1, 0, 0x20, 0], 9);
    assert_eq!(Server::new().hear(&message), Err(Error::TooLong));
    let (mut server, mut session) = Server::connected();
    let record = session.forge(23, &[1; (1 << 14) + 1]);
    assert_eq!(server.hear(&record), Err(Error::TooLong));
    assert_eq!(Server::new().hear(&[0, 0, 128, 0, 128]), Err(Error::NotTls));
}

#[test]
fn keys_are_updated_once_for_any_number_of_requests() {
    let (mut server, mut client) = Server::connected();
    let requests = [client.ask_for_update(), client.ask_for_update()];
    server.hear(&requests.concat()).unwrap();
    server.hear(&client.protect(b"after", 9)).unwrap();
    assert_eq!(server.data, b"after");
    let (session, _) = server.session.as_mut().unwrap();
    assert_eq!(client.open(&mut session.key_update().unwrap()), Ok(0));
    assert_eq!(session.key_update(), None);
    assert_eq!(client.open(&mut session.protect(b"back", 9)), Ok(4));
    assert_eq!(
        server.hear(&client.alert(Error::Closed)),
        Err(Error::Closed)
    );
}

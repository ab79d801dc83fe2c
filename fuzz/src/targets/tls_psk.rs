//! What a host sends to a port with TLS. A real client makes the records, since no fuzzer finds a
//! key. The input changes its ClientHello, and puts records of any kind after the handshake.

use tls_psk::testing::{Client, records};
use tls_psk::{Error, Framer, Handshake, MAX_RECORD, Progress, Session};

use crate::input::{Input, chunk};

const KEY: [u8; 32] = [7; 32];

#[derive(Default)]
struct Server {
    framer: Framer,
    handshake: Handshake<()>,
    session: Option<Box<Session>>,
    buffer: Vec<u8>,
}

impl Server {
    fn hear(&mut self, mut bytes: &[u8]) -> Result<Vec<u8>, Error> {
        self.buffer.resize(MAX_RECORD, 0);
        let mut answer = Vec::new();
        while let Some(length) = self.framer.gather(&mut bytes, &mut self.buffer)? {
            let record = &mut self.buffer[..length];
            if let Some(session) = &mut self.session {
                assert!(session.open(record)? < length);
                continue;
            }
            match self.handshake.take(record)? {
                Progress::Waiting => {}
                Progress::Hello => {
                    answer.extend(self.handshake.answer(|_| vec![(KEY.into(), ())])?)
                }
                Progress::Done(session, ()) => self.session = Some(session),
            }
        }
        Ok(answer)
    }
}

pub fn run(bytes: &[u8]) -> bool {
    let mut stranger = Server::default();
    stranger.hear(bytes).ok();
    assert!(stranger.session.is_none(), "it needed no key");

    let (mut input, mut server) = (Input(bytes), Server::default());
    let (client, fragment) = (Client::new(b"host", &KEY), 1 + usize::from(input.byte()));
    let (mut hello, place) = (client.hello.clone(), usize::from(input.byte()));
    (hello.iter_mut().skip(place).zip(input.chunk())).for_each(|(byte, change)| *byte ^= change);
    let answer = server.hear(&records(&hello, fragment)).unwrap_or_default();
    assert_eq!(answer.is_empty(), hello != client.hello);
    if answer.is_empty() {
        return false;
    }
    let (mut session, finished) = client.finish(&answer, fragment);
    server.hear(&finished).expect("the client has the key");
    while let Some(kind) = input.step() {
        if server.hear(&session.forge(kind, input.chunk())).is_err() {
            return false;
        }
    }
    true
}

pub fn seeds() -> Vec<Vec<u8>> {
    let data = [&[23][..], &chunk(b"data")].concat();
    let update = [&[22][..], &chunk(&[24, 0, 0, 1, 1])].concat();
    vec![
        [&[9, 0][..], &chunk(&[]), &data, &update].concat(),
        [&[200, 60][..], &chunk(&[0; 8]), &update].concat(),
    ]
}

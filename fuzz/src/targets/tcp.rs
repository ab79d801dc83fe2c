//! A host's NVMe/TCP stream, cut anywhere, while the controller asks for data and answers.
//! No byte may go to a slot, or a place in it, that is not waiting for one.

use nvmf::tcp::pdu::{Initialisation, Transfer, kind};
use nvmf::tcp::{Digest, MAX_CAPSULE_DATA, Received, Receiver, Settings};
use nvmf::wire::Command;
use zerocopy::IntoBytes;

use crate::input::{Input, chunk};

const DEPTH: usize = 4;
const FEED: u8 = 0;
const ASK: u8 = 1;
const ANSWER: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Slot {
    Free,
    /// With the bytes so far.
    Arriving(u32),
    Held,
    /// With the bytes so far, and those asked for.
    Fetching(u32, u32),
    Fetched,
}

pub fn run(bytes: &[u8]) -> bool {
    let (mut input, mut receiver) = (Input(bytes), Receiver::default());
    let (mut slots, mut is_accepted) = ([Slot::Free; DEPTH], false);
    receiver.deepen(DEPTH as u16);
    while let Some(step) = input.step() {
        let index = usize::from(step / 3) % DEPTH;
        match (step % 3, slots[index]) {
            (FEED, _) => {
                let mut piece = input.chunk();
                loop {
                    match receiver.next(&mut piece) {
                        Ok(None) => break,
                        Ok(Some(Received::Farewell)) => return is_accepted,
                        Ok(Some(received)) => is_accepted |= follow(&mut slots, received),
                        Err(why) => {
                            let pdu = receiver.termination(why);
                            assert_eq!(pdu[4..8], (pdu.len() as u32).to_le_bytes());
                            return is_accepted;
                        }
                    }
                }
                assert!(piece.is_empty());
            }
            (ASK, Slot::Held) => {
                let length = 1 + u32::from(input.value::<u16>());
                receiver.ask_for_data(index as u16, length);
                slots[index] = Slot::Fetching(0, length);
            }
            (ANSWER, Slot::Held | Slot::Fetched) => {
                receiver.release(index as u16);
                slots[index] = Slot::Free;
            }
            _ => {}
        }
    }
    is_accepted
}

/// Returns whether a capsule is whole.
fn follow(slots: &mut [Slot; DEPTH], received: Received<'_>) -> bool {
    let (Received::Command { slot, .. }
    | Received::CapsuleData { slot, .. }
    | Received::Capsule { slot, .. }
    | Received::Data { slot, .. }
    | Received::Transfer { slot, .. }) = received
    else {
        return false;
    };
    let slot = &mut slots[usize::from(slot)];
    *slot = match (*slot, received) {
        (Slot::Free, Received::Command { .. }) => Slot::Arriving(0),
        (Slot::Arriving(at), Received::CapsuleData { offset, bytes, .. }) if offset == at => {
            assert!(at + bytes.len() as u32 <= MAX_CAPSULE_DATA);
            Slot::Arriving(at + bytes.len() as u32)
        }
        (Slot::Arriving(at), Received::Capsule { data_bytes, .. }) if data_bytes == at => {
            Slot::Held
        }
        (Slot::Fetching(at, end), Received::Data { offset, bytes, .. }) if offset == at => {
            assert!(at + bytes.len() as u32 <= end);
            Slot::Fetching(at + bytes.len() as u32, end)
        }
        (Slot::Fetching(at, end), Received::Transfer { .. }) if at == end => Slot::Fetched,
        wrong => panic!("{wrong:?}"),
    };
    *slot == Slot::Held
}

pub fn seeds() -> Vec<Vec<u8>> {
    let conversation = |digests: u8| {
        let settings = Settings {
            header_digest: digests & 1 != 0,
            data_digest: digests & 2 != 0,
            alignment: digests,
        };
        let feed = |bytes: &[u8]| [vec![FEED], chunk(bytes)].concat();
        let pdu = |kind, fields: &[u8], data: &[u8]| {
            let digest = settings.data_digest.then(|| Digest::of(data).to_vec());
            let header = settings.header(kind, 0, fields, data.len());
            feed(&[&header, data, &digest.unwrap_or_default()].concat())
        };
        let request = Initialisation {
            version: 0.into(),
            alignment: 0,
            digests,
            limit: 0.into(),
        };
        [
            feed(&Settings::initialisation(kind::IC_REQUEST, request)),
            pdu(kind::COMMAND, Command::new(1).as_bytes(), b"data"),
            vec![ASK, 7, 0],
            pdu(
                kind::H2C_DATA,
                Transfer::new(0, 0, 0, 4).as_bytes(),
                b"more",
            ),
            pdu(
                kind::H2C_DATA,
                Transfer::new(0, 0, 4, 4).as_bytes(),
                b"last",
            ),
            vec![ANSWER],
        ]
        .concat()
    };
    (0..4).map(conversation).collect()
}

//! Every work request that Linux's user space has, in each shape and in both directions.
//!
//! The leader announces each case. Its target prepares its buffer and says so. Its actor posts
//! the request, checks what came back, and says so. The target then checks what arrived.
//! `verbs_peer.py` follows in the same way as [`follow`].

use alloc::vec;
use alloc::vec::Vec;

use boot::log::info;
use erdma::{
    Access, MAX_INLINE_BYTES, MAX_SGES, Memory, Operation, Payload, Region, Remote, Request, Result,
};
use test_kernels::{Channel, Place, pattern};
use zerocopy::{Immutable, IntoBytes, TryFromBytes};

const BUFFER_SIZE: usize = 16384;
/// Where the target's bytes start: aligned for atomics, and just short of a page's end.
const OFFSET: usize = 4088;
/// The bytes left out between an actor's SGEs.
const GAP: usize = 100;
const OLD_VALUE: u64 = 0x0102_0304_ffff_fff0;
const OPERAND: u64 = 0x1000_0000_0000_0021;

#[derive(Clone, Copy, Debug, PartialEq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
enum Verb {
    End,
    Send,
    SendWithImmediate,
    Write,
    WriteWithImmediate,
    Read,
    SwapThatMatches,
    SwapThatMisses,
    FetchAndAdd,
}

#[derive(Clone, Copy, Debug, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Case {
    verb: Verb,
    leader_acts: bool,
    inline: bool,
    /// How many SGEs share the length, equally.
    pieces: u8,
    length: u32,
    /// The seed of the data, and the immediate. Bit 0 asks for a fence, and bit 1 solicits.
    number: u32,
}

impl Case {
    fn data(self) -> Vec<u8> {
        pattern(self.number, self.length as usize)
    }

    fn immediate(self) -> Option<u32> {
        let has_one = matches!(
            self.verb,
            Verb::SendWithImmediate | Verb::WriteWithImmediate
        );
        has_one.then_some(self.number)
    }

    /// What the target holds at [`OFFSET`] before the request, and after it.
    fn target_bytes(self) -> (Vec<u8>, Vec<u8>) {
        let counter = |new: u64| (OLD_VALUE.as_bytes().to_vec(), new.as_bytes().to_vec());
        match self.verb {
            Verb::End | Verb::Send | Verb::SendWithImmediate => (vec![], vec![]),
            Verb::Write | Verb::WriteWithImmediate => (vec![], self.data()),
            Verb::Read => (self.data(), self.data()),
            Verb::SwapThatMatches => counter(OPERAND),
            Verb::SwapThatMisses => counter(OLD_VALUE),
            Verb::FetchAndAdd => counter(OLD_VALUE + OPERAND),
        }
    }
}

fn cases() -> impl Iterator<Item = Case> {
    use Verb::*;
    let (most_inline, most_pieces) = (MAX_INLINE_BYTES as u32, MAX_SGES as u8);
    // Whether it is inline, its pieces, and its length.
    let payloads = [
        (false, 0, 0),
        (true, 1, 13),
        (true, 3, most_inline),
        (false, 1, 8000),
        (false, 2, 2),
        (false, most_pieces, 6006),
    ];
    let carriers = [Send, SendWithImmediate, Write, WriteWithImmediate];
    let carried = (carriers.into_iter()).flat_map(move |verb| payloads.map(|shape| (verb, shape)));
    let reads = [1, 8000].map(|length| (Read, (false, 1, length)));
    let atomics = [SwapThatMatches, SwapThatMisses, FetchAndAdd].map(|verb| (verb, (false, 1, 8)));
    let kinds = carried.chain(reads).chain(atomics);
    let both_ways = [true, false].map(|leader_acts| kinds.clone().map(move |it| (leader_acts, it)));
    (both_ways.into_iter().flatten().zip(0x0a0b_0c00..)).map(
        |((leader_acts, (verb, (inline, pieces, length))), number)| Case {
            verb,
            leader_acts,
            inline,
            pieces,
            length,
            number,
        },
    )
}

pub fn lead(channel: &mut Channel) -> Result<()> {
    let mut side = Side::new(channel)?;
    for case in cases() {
        side.channel.tell(&case)?;
        side.play(case, case.leader_acts)?;
    }
    channel.tell(&[Verb::End as u8; size_of::<Case>()])?;
    info!("{} work requests crossed", cases().count());
    Ok(())
}

pub fn follow(channel: &mut Channel) -> Result<()> {
    let mut side = Side::new(channel)?;
    loop {
        match Case::try_read_from_bytes(&side.channel.receive()?.bytes).unwrap() {
            case if case.verb == Verb::End => return Ok(()),
            case => side.play(case, !case.leader_acts)?,
        }
    }
}

struct Side<'a, 'b> {
    channel: &'a mut Channel<'b>,
    memory: Memory,
    region: Region,
    target: Remote,
}

impl<'a, 'b> Side<'a, 'b> {
    fn new(channel: &'a mut Channel<'b>) -> Result<Self> {
        let (memory, region) = (channel.station.node).create_buffer(BUFFER_SIZE, Access::all())?;
        channel.tell(&Place::new(region.remote(), BUFFER_SIZE))?;
        let target = channel.hear::<Place>()?.start().offset(OFFSET as u64);
        Ok(Self {
            channel,
            memory,
            region,
            target,
        })
    }

    fn play(&mut self, case: Case, acts: bool) -> Result<()> {
        self.memory.zero();
        if acts {
            self.channel.hear::<()>()?;
            self.act(case)?;
            self.channel.tell(&())
        } else {
            self.be_target(case)
        }
    }

    fn act(&mut self, case: Case) -> Result<()> {
        let (data, target) = (case.data(), self.target);
        let fetches = case.verb as u8 >= Verb::Read as u8;
        let piece_size = data.len().checked_div(case.pieces.into()).unwrap_or(1);
        let mut sges = Vec::new();
        for (index, piece) in data.chunks(piece_size).enumerate() {
            let start = index * (piece_size + GAP);
            self.memory
                .write(start, if fetches { &[] } else { piece })?;
            sges.push(self.region.sge(start..start + piece_size)?);
        }
        let payload = match case.inline {
            true => Payload::Inline(&data),
            false => Payload::Gather(&sges),
        };
        let swap = |expected| Request::compare_and_swap(sges[0], target, expected, OPERAND);
        let (request, operation) = match case.verb {
            Verb::End | Verb::Send => (Request::send(payload), Operation::Send),
            Verb::SendWithImmediate => (
                Request::send_with_immediate(payload, case.number),
                Operation::Send,
            ),
            Verb::Write => (Request::write(payload, target), Operation::Write),
            Verb::WriteWithImmediate => (
                Request::write_with_immediate(payload, target, case.number),
                Operation::Write,
            ),
            Verb::Read => (Request::read(sges[0], target), Operation::Read),
            Verb::SwapThatMatches => (swap(OLD_VALUE), Operation::CompareAndSwap),
            Verb::SwapThatMisses => (swap(OLD_VALUE + 1), Operation::CompareAndSwap),
            Verb::FetchAndAdd => (
                Request::fetch_and_add(sges[0], target, OPERAND),
                Operation::FetchAndAdd,
            ),
        };
        let completion = self.channel.run(with_flags(request, case.number))?;
        assert_eq!(completion.operation(), operation, "{case:?}");
        if fetches {
            self.expect_only(0, &case.target_bytes().0, case)?;
        }
        Ok(())
    }

    fn be_target(&mut self, case: Case) -> Result<()> {
        let (before, after) = case.target_bytes();
        self.memory.write(OFFSET, &before)?;
        self.channel.tell(&())?;
        let arrival = match case.verb {
            Verb::Send | Verb::SendWithImmediate => Some((Operation::Receive, case.data())),
            Verb::WriteWithImmediate => Some((Operation::ReceiveWrite, vec![])),
            _ => None,
        };
        if let Some((operation, bytes)) = arrival {
            let message = self.channel.receive()?;
            let completion = message.completion;
            let seen = (
                completion.operation(),
                completion.length(),
                completion.immediate(),
            );
            assert_eq!(seen, (operation, case.length, case.immediate()), "{case:?}");
            assert!(message.bytes == bytes, "wrong bytes in {case:?}");
        }
        self.channel.hear::<()>()?;
        self.expect_only(OFFSET, &after, case)
    }

    /// Checks that the buffer has `bytes` at `offset`, and zeros all around.
    fn expect_only(&self, offset: usize, bytes: &[u8], case: Case) -> Result<()> {
        let mut expected = [0; BUFFER_SIZE];
        expected[offset..][..bytes.len()].copy_from_slice(bytes);
        let actual: [u8; BUFFER_SIZE] = self.memory.read_value(0)?;
        assert!(actual == expected, "wrong memory after {case:?}");
        Ok(())
    }
}

fn with_flags(request: Request, number: u32) -> Request {
    match number % 4 {
        0 => request,
        1 => request.fenced(),
        2 => request.solicited(),
        _ => request.fenced().solicited(),
    }
}

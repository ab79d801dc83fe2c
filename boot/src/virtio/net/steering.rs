//! Spreads arriving frames over the queue pairs (section 5.1.6.5).

use alloc::vec::Vec;
use core::time::Duration;

use super::super::{Buffer, Error, Transport};
use super::{Features, Shared};
use crate::memory::FRAME_SIZE;
use crate::{clock, random};

const CONFIG_PAIRS: usize = 8;
const CONFIG_KEY_SIZE: usize = 17;
const CONFIG_TABLE_LENGTH: usize = 18;
const CONFIG_HASH_TYPES: usize = 20;
const MOST_PAIRS: u16 = 0x7fff;

const CLASS_MQ: u8 = 4;
const PAIRS_SET: u8 = 0;
const RSS_CONFIG: u8 = 1;
const HASH_TCP: u32 = 1 << 1 | 1 << 4;
const KEY_SIZE: u8 = 40;
const TABLE_LENGTH: u16 = 128;
const OK: u8 = 0;
const PATIENCE: Duration = Duration::from_secs(2);

fn can_spread(features: Features) -> bool {
    features.contains(Features::CTRL_VQ) && features.intersects(Features::MQ | Features::RSS)
}

/// How many queue pairs the card has.
pub(super) fn pairs(transport: &Transport, features: Features) -> u16 {
    match can_spread(features) {
        true => u16::from_le_bytes(transport.config(CONFIG_PAIRS)).clamp(1, MOST_PAIRS),
        false => 1,
    }
}

pub(super) fn control_queue(
    transport: &mut Transport,
    features: Features,
) -> Result<Option<Shared>, Error> {
    let index = 2 * pairs(transport, features);
    let open = || Shared::new(transport.queue(index, 4)?, FRAME_SIZE);
    can_spread(features).then(open).transpose()
}

/// With RSS, TCP's connections go to all `pairs` but the first, which gets everything else.
/// Without, the card chooses: most follow the pair that a connection last sent on.
pub(super) fn spread(
    transport: &Transport,
    features: Features,
    control: &mut Shared,
    pairs: u16,
) -> Result<(), Error> {
    if !features.contains(Features::RSS) {
        return command(control, PAIRS_SET, &pairs.to_le_bytes());
    }
    let [key_size] = transport.config(CONFIG_KEY_SIZE).map(|it| it.min(KEY_SIZE));
    let longest = u16::from_le_bytes(transport.config(CONFIG_TABLE_LENGTH));
    let length = 1 << longest.clamp(1, TABLE_LENGTH).ilog2();
    let types = u32::from_le_bytes(transport.config(CONFIG_HASH_TYPES)) & HASH_TCP;
    let table = (0..length).map(|it: u16| it.checked_rem(pairs - 1).map_or(0, |it| it + 1));
    let words = [length - 1, 0].into_iter().chain(table).chain([pairs]);
    let mut config = Vec::from(types.to_le_bytes());
    config.extend(words.flat_map(u16::to_le_bytes).chain([key_size]));
    config.extend((0..key_size).map(|_| random::u64() as u8));
    command(control, RSS_CONFIG, &config)
}

/// It is the queue's only request. After an error the caller drops the queue.
fn command(control: &mut Shared, command: u8, data: &[u8]) -> Result<(), Error> {
    let (request, start) = (
        [&[CLASS_MQ, command], data, &[!OK]].concat(),
        control.memory.address(),
    );
    let answer = request.len() - 1;
    // SAFETY: the longest request is far shorter than the memory, and the device holds none.
    unsafe { control.bytes(0, request.len()) }.copy_from_slice(&request);
    let chain = [
        Buffer::readable(start, 2),
        Buffer::readable(start + 2, data.len() as u32),
        Buffer::writable(start + answer as u64, 1),
    ];
    // SAFETY: the memory is next touched after the request has been popped, or freed after a reset.
    unsafe { control.queue.push(chain) }.ok_or(Error::Features)?;
    control.queue.notify();
    let deadline = clock::now() + PATIENCE;
    while !control.queue.has_used() && clock::now() < deadline {}
    control.queue.pop()?.ok_or(Error::Features)?;
    // SAFETY: the request has been popped.
    let is_done = unsafe { control.bytes(answer, 1) } == [OK];
    is_done.then_some(()).ok_or(Error::Features)
}

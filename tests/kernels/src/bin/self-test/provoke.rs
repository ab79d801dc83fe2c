//! What two machines find out by breaking the rules. The model calls each of these a violation.

use erdma::{Access, Error, Fault, Mode, Payload, Remote, Request, Result};

use crate::link::{BUFFER_SIZE, Link, Trial};
use crate::together::fast_region;

const fn fails(fault: Fault) -> Result<()> {
    Err(Error::Work(fault))
}

pub const TRIALS: &[Trial] = &[
    Trial::led(
        "17: the sink of a read needs the right of remote write",
        read_into_a_local_region,
        fails(Fault::NoRight),
    )
    .only_in(Mode::Iwarp),
    Trial::led(
        "28: a write past the end of the peer's region is refused",
        |link| write(link, link.peer.offset(BUFFER_SIZE as u64)),
        fails(Fault::General),
    ),
    Trial::led(
        "21, 28: a write with the wrong key byte is refused",
        write_with_a_stale_key,
        fails(Fault::General),
    ),
    Trial::of(
        "28: a send that is longer than its receive fails on both sides",
        Some((|link| link.send(&[0; 9]), fails(Fault::General))),
        Some((|link| link.receive(8).map(drop), fails(Fault::OutOfBounds))),
    ),
    Trial::led(
        "21: a fast region that is valid cannot be registered",
        register_twice,
        fails(Fault::BadKey),
    ),
    Trial::led(
        "21: a key that was invalidated is refused",
        use_an_invalidated_key,
        fails(Fault::BadKey),
    ),
];

fn read_into_a_local_region(link: &mut Link) -> Result<()> {
    let (_memory, region) = link.node.create_buffer(8, Access::LOCAL_WRITE)?;
    link.run(Request::read(region.sge(..)?, link.peer))
}

/// A write may complete before the peer has seen it, so a read follows and gives the outcome.
fn write(link: &mut Link, target: Remote) -> Result<()> {
    link.queues.qp.post_batch([
        Request::write(Payload::Inline(b"stray"), target),
        Request::read(link.region.sge(..8)?, link.peer).signalled(),
    ])?;
    link.complete().map(drop)
}

fn write_with_a_stale_key(link: &mut Link) -> Result<()> {
    let key = link.peer.key ^ 1;
    write(link, Remote { key, ..link.peer })
}

fn register_twice(link: &mut Link) -> Result<()> {
    let mut region = fast_region(link)?;
    for _ in 0..2 {
        region.map(&link.memory, .., Access::READ_SINK)?;
        link.run(Request::register(&region))?;
    }
    Ok(())
}

fn use_an_invalidated_key(link: &mut Link) -> Result<()> {
    let mut region = fast_region(link)?;
    region.map(&link.memory, .., Access::READ_SINK)?;
    link.run(Request::register(&region))?;
    link.run(Request::invalidate(&region))?;
    link.run(Request::write(&region.sge(..8)?, link.peer))
}

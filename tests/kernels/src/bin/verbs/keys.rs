//! The work requests that only kernels have: fast registration and its three invalidations.
//!
//! Registering a region that is still valid fails. So each registration here also proves the
//! invalidation before it.

use alloc::vec;

use boot::log::info;
use erdma::{Access, Memory, Operation, PAGE_SIZE, Payload, Request, Result};
use test_kernels::{Channel, Place, pattern};

/// Sizes whose pages fit in the request itself, and that need the region's table.
const SIZES: [usize; 2] = [2 * PAGE_SIZE, 20 * PAGE_SIZE];
const OFFSET: usize = 1234;
const MEMORY_SIZE: usize = 21 * PAGE_SIZE;

pub fn lend(channel: &mut Channel) -> Result<()> {
    let node = &mut channel.station.node;
    let mut memory = Memory::allocate(node.device.machine(), MEMORY_SIZE)?;
    let pending = (node.device).create_fast_region(&node.pd, MEMORY_SIZE / PAGE_SIZE);
    let mut region = node.device.wait(pending)?;

    for size in SIZES {
        let range = OFFSET..OFFSET + size;
        let holds = |memory: &Memory, seed| {
            let mut bytes = vec![0; size];
            memory.read(OFFSET, &mut bytes).unwrap();
            bytes == pattern(seed, size)
        };

        // The peer writes, and its message takes the key away.
        region.map(&memory, range.clone(), Access::READ_SINK)?;
        let registered = channel.run(Request::register(&region))?;
        assert_eq!(registered.operation(), Operation::Register);
        channel.tell(&Place::new(region.remote(), size))?;
        let message = channel.receive()?;
        assert_eq!(message.completion.invalidated_key(), Some(region.key()));
        assert!(message.bytes == b"written" && holds(&memory, 1));

        // One doorbell registers the sink and reads, and the read takes the key away.
        let source: Place = channel.hear()?;
        region.map(&memory, range.clone(), Access::READ_SINK)?;
        channel.qp.post(Request::register(&region))?;
        channel.run(Request::read_with_invalidate(
            region.sge(..)?,
            source.start(),
        ))?;
        assert!(holds(&memory, 2));

        // The peer reads, and we take the key away ourselves.
        memory.write(OFFSET, &pattern(3, size))?;
        region.map(&memory, range, Access::REMOTE_READ)?;
        channel.qp.post(Request::register(&region))?;
        channel.tell(&Place::new(region.remote(), size))?;
        channel.hear::<()>()?;
        let invalidated = channel.run(Request::invalidate(&region))?;
        assert_eq!(invalidated.operation(), Operation::Invalidate);
    }
    info!("fast registrations were invalidated in all three ways");
    Ok(())
}

pub fn borrow(channel: &mut Channel) -> Result<()> {
    let (mut memory, region) = (channel.station.node).create_buffer(MEMORY_SIZE, Access::all())?;
    for size in SIZES {
        let whole = region.sge(..size)?;

        let sink = channel.hear::<Place>()?.start();
        memory.write(0, &pattern(1, size))?;
        channel.qp.post(Request::write(&whole, sink))?;
        channel.run(Request::send_with_invalidate(
            Payload::Inline(b"written"),
            sink.key,
        ))?;

        memory.write(0, &pattern(2, size))?;
        channel.tell(&Place::new(region.remote(), size))?;

        let source = channel.hear::<Place>()?.start();
        channel.run(Request::read(whole, source))?;
        let mut bytes = vec![0; size];
        memory.read(0, &mut bytes)?;
        assert!(bytes == pattern(3, size));
        channel.tell(&())?;
    }
    Ok(())
}

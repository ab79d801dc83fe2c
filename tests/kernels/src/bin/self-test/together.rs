//! What two machines find out by doing only what the driver's rules allow.

use core::time::Duration;

use boot::clock;
use boot::log::info;
use erdma::{
    Access, Error, FastRegion, Fault, MAX_OUTSTANDING_READS, Memory, Mode, Notify, PAGE_SIZE,
    Payload, QpOptions, Remote, Request, Result, Sge,
};
use test_kernels::{pattern, within};

use crate::alone::scattered;
use crate::link::{BUFFER_SIZE, Link, Queues, REPLY_TIME, SEND_WQEBBS, Trial, verify};

const LAPS: usize = 3;
const HUGE_PAGE: usize = 2 << 20;
const LATE_BY: Duration = Duration::from_millis(300);

pub const TRIALS: &[Trial] = &[
    Trial::led(
        "29, 30, 31: a connection that was handed over carries writes and reads",
        write_and_read_back,
        Ok(()),
    )
    .only_in(Mode::Iwarp),
    Trial::led(
        "36, 37: a connection that datagrams set up carries writes and reads of many packets",
        write_and_read_back,
        Ok(()),
    )
    .only_in(Mode::RoceV2),
    Trial::led(
        "38: the peer serves as many reads at once as a QP may post",
        read_deeply,
        Ok(()),
    ),
    Trial::of(
        "41: an inline send can invalidate the peer's key",
        Some((invalidate_inline, Ok(()))),
        Some((lend_a_key, Ok(()))),
    ),
    Trial::led(
        "10, 12: WQEs may straddle pages, and a CQ that is never armed may lap",
        lap_the_rings,
        Ok(()),
    ),
    Trial::of(
        "27: a send waits for a receive that is posted late",
        Some((|link| link.send(b"early"), Ok(()))),
        Some((receive_late, Ok(()))),
    ),
    Trial::led(
        "16: the local DMA key serves as the source of a write",
        write_from_bus_address,
        Ok(()),
    ),
    Trial::led(
        "22: atomics, if offered, work on little-endian numbers",
        add_and_swap,
        Ok(()),
    ),
    Trial::led(
        "20, 21, 35: a fast region can be registered again as soon as it is invalidated",
        reuse_a_fast_region,
        Ok(()),
    ),
    Trial::led(
        "13: a request waits for its doorbell",
        hold_back_a_request,
        Ok(()),
    ),
    Trial::led(
        "14, 15: arming a CQ that has an unpolled entry fires at once",
        arm_late,
        Ok(()),
    ),
    Trial::led(
        "18, 19: large regions hold data at any offset and page size",
        use_large_regions,
        Ok(()),
    ),
    Trial::led(
        "23, 24: a connected QP can be destroyed, and then completes nothing",
        destroy_a_busy_qp,
        Ok(()),
    ),
    Trial::of(
        "26: a disconnect flushes the peer's receives",
        None,
        Some((
            |link| link.receive(8).map(drop),
            Err(Error::Work(Fault::Flushed)),
        )),
    ),
];

/// Reads the start of the peer's buffer, and compares it.
fn peer_holds(link: &mut Link, expected: &[u8]) -> Result<()> {
    link.memory.zero();
    let sink = link.region.sge(..expected.len())?;
    (link.queues.qp).post_batch([Request::read(sink, link.peer).signalled()])?;
    link.complete()?;
    holds(&link.memory, expected)
}

fn holds(memory: &Memory, expected: &[u8]) -> Result<()> {
    let mut bytes = alloc::vec![0; expected.len()];
    memory.read(0, &mut bytes)?;
    verify(bytes == expected)
}

fn fill_peer(link: &mut Link, data: &[u8]) -> Result<()> {
    link.memory.write(0, data)?;
    let source = link.region.sge(..data.len())?;
    (link.queues.qp).post_batch([Request::write(&source, link.peer).signalled()])?;
    link.complete().map(drop)
}

fn write_and_read_back(link: &mut Link) -> Result<()> {
    let (data, start) = (pattern(1, BUFFER_SIZE), clock::now());
    fill_peer(link, &data)?;
    peer_holds(link, &data)?;
    info!(
        "seen: {BUFFER_SIZE} bytes there and back in {:?}",
        clock::now() - start
    );
    Ok(())
}

fn read_deeply(link: &mut Link) -> Result<()> {
    const PIECE: usize = BUFFER_SIZE / MAX_OUTSTANDING_READS;
    let data = pattern(5, BUFFER_SIZE);
    fill_peer(link, &data)?;
    link.memory.zero();
    for start in (0..BUFFER_SIZE).step_by(PIECE) {
        let sink = link.region.sge(start..start + PIECE)?;
        (link.queues.qp).post(Request::read(sink, link.peer.offset(start as u64)))?;
    }
    link.queues.qp.signal_last();
    link.queues.qp.ring();
    link.complete()?;
    holds(&link.memory, &data)
}

/// As long as an NVMe response, which the appliance sends in this way.
const RESPONSE: &[u8] = b"sixteen bytes...";

fn invalidate_inline(link: &mut Link) -> Result<()> {
    link.receive(Remote::SIZE)?;
    let key = Remote::from_bytes(link.memory.read_value(0)?).key;
    link.run(Request::send_with_invalidate(
        Payload::Inline(RESPONSE),
        key,
    ))?;
    // The leader hangs up, so it must end last.
    link.receive(0).map(drop)
}

fn lend_a_key(link: &mut Link) -> Result<()> {
    let mut region = fast_region(link)?;
    region.map(&link.memory, .., Access::READ_SINK)?;
    link.run(Request::register(&region))?;
    let offer = region.remote().to_bytes();
    link.queues
        .qp
        .post(Request::send(Payload::Inline(&offer)))?;
    let response = link.receive(RESPONSE.len())?;
    verify(response.invalidated_key() == Some(region.key()))?;
    holds(&link.memory, RESPONSE)?;
    // Only a region that is invalid can be registered.
    region.map(&link.memory, .., Access::READ_SINK)?;
    link.run(Request::register(&region))?;
    link.send(&[])
}

/// Each WQE here has three WQEBBs, so some cross each page's end and the ring's.
fn lap_the_rings(link: &mut Link) -> Result<()> {
    const RECORD: usize = 64;
    const BATCH: usize = SEND_WQEBBS / 4;
    for batch in 0..LAPS * link.queues.cq.handle().entries() / BATCH {
        let data = pattern(batch as u32, BATCH * RECORD);
        let peer = link.peer;
        let write = |(index, record)| {
            let target = peer.offset((index * RECORD) as u64);
            Request::write(Payload::Inline(record), target).signalled()
        };
        (link.queues.qp).post_batch(data.chunks(RECORD).enumerate().map(write))?;
        (0..BATCH).try_for_each(|_| link.complete().map(drop))?;
        peer_holds(link, &data)?;
    }
    Ok(())
}

fn receive_late(link: &mut Link) -> Result<()> {
    link.idle(LATE_BY);
    link.receive(8)?;
    holds(&link.memory, b"early")
}

fn write_from_bus_address(link: &mut Link) -> Result<()> {
    let data = pattern(2, PAGE_SIZE);
    link.memory.write(0, &data)?;
    let (address, key) = (link.memory.pages()[0].bus, link.queues.qp.dma_key());
    #[allow(unsafe_code, reason = "a bus address has no safe form")]
    // SAFETY: the key is this QP's, and the link's memory lasts as long as its QP.
    let source = unsafe { Sge::from_bus(address, PAGE_SIZE as u32, key) };
    link.run(Request::write(&source, link.peer))?;
    peer_holds(link, &data)
}

fn add_and_swap(link: &mut Link) -> Result<()> {
    if !link.node.device.info().atomics {
        info!("seen: this adapter offers no atomics");
        return Ok(());
    }
    fill_peer(link, &0xff_u64.to_le_bytes())?;
    let [added, swapped] = [link.region.sge(..8)?, link.region.sge(8..16)?];
    link.queues.qp.post_batch([
        Request::fetch_and_add(added, link.peer, 1),
        Request::compare_and_swap(swapped, link.peer, 0x100, 7).signalled(),
    ])?;
    link.complete()?;
    verify(link.memory.read_value::<[u64; 2]>(0)? == [0xff, 0x100])?;
    peer_holds(link, &7_u64.to_le_bytes())
}

pub fn fast_region(link: &mut Link) -> Result<FastRegion> {
    let node = &mut link.node;
    let pending = (node.device).create_fast_region(&node.pd, BUFFER_SIZE / PAGE_SIZE);
    node.device.wait(pending)
}

fn reuse_a_fast_region(link: &mut Link) -> Result<()> {
    let mut region = fast_region(link)?;
    let sizes = [PAGE_SIZE, BUFFER_SIZE, BUFFER_SIZE, PAGE_SIZE];
    for (round, size) in (0..).zip(sizes) {
        let data = pattern(round, size);
        fill_peer(link, &data)?;
        link.memory.zero();
        region.map(&link.memory, ..size, Access::READ_SINK)?;
        link.queues.qp.post(Request::register(&region))?;
        if round % 2 == 0 {
            link.run(Request::read_with_invalidate(region.sge(..)?, link.peer))?;
        } else {
            (link.queues.qp).post(Request::read(region.sge(..)?, link.peer))?;
            link.run(Request::invalidate(&region).fenced())?;
        }
        holds(&link.memory, &data)?;
    }
    Ok(())
}

fn hold_back_a_request(link: &mut Link) -> Result<()> {
    link.queues
        .qp
        .post(Request::write(Payload::Inline(b"late"), link.peer))?;
    link.idle(LATE_BY);
    // Only an adapter that has yet to read the request can see this change.
    link.queues.qp.signal_last();
    link.queues.qp.ring();
    link.complete().map(drop)
}

fn arm_late(link: &mut Link) -> Result<()> {
    let events = link.node.device.take_event_queue(1);
    let mut events = events.ok_or(Error::Unsupported("event queues"))?;
    let write = Request::write(Payload::Inline(b"early"), link.peer);
    link.queues.qp.post_batch([write.signalled()])?;
    link.idle(LATE_BY);
    link.queues.cq.arm(Notify::Next);
    let fired = within(REPLY_TIME, || events.poll()).ok_or(Error::Timeout("an event"))?;
    verify(fired == link.queues.cq.number())
}

/// Reads into the far end of scattered pages, which need several tables, and of a huge page.
fn use_large_regions(link: &mut Link) -> Result<()> {
    const START: usize = 123;
    let data = pattern(4, BUFFER_SIZE);
    fill_peer(link, &data)?;
    let (machine, size) = (*link.node.device.machine(), 2 * HUGE_PAGE);
    for memory in [
        scattered(&machine, size)?,
        Memory::allocate_runs(&machine, size)?,
    ] {
        let node = &mut link.node;
        let pending = (node.device).register(&node.pd, &memory, START.., Access::READ_SINK);
        let region = node.device.wait(pending)?;
        info!("seen: a region with pages of {} bytes", region.page_size());
        link.run(Request::read(
            region.sge(region.size() - BUFFER_SIZE..)?,
            link.peer,
        ))?;
        verify(memory.read_value::<[u8; BUFFER_SIZE]>(size - BUFFER_SIZE)? == *data)?;
    }
    Ok(())
}

fn destroy_a_busy_qp(link: &mut Link) -> Result<()> {
    link.queues.qp.post_receive(link.region.sge(..)?, 0)?;
    link.queues.qp.ring();
    let idle = Queues::new(&mut link.node.device, &link.node.pd, QpOptions::new(4, 1))?;
    let Queues { qp, mut cq } = core::mem::replace(&mut link.queues, idle);
    link.node.device.wait(link.node.device.destroy(qp))?;
    while cq.poll().is_some() {}
    link.idle(LATE_BY);
    verify(cq.poll().is_none())
}

//! What one machine can find out by itself.

use alloc::vec::Vec;

use boot::erdma::{Bar0, Pair};
use boot::log::info;
use boot::{clock, memory};
use erdma::{
    Access, Completion, CqOptions, Device, Error, Fault, MAX_SEND_WQEBBS, Memory, Mode, Payload,
    QpOptions, QpState, Request, Result, Sge,
};
use test_kernels::within;

use crate::link::{Queues, REPLY_TIME};
use crate::report::Report;

/// More pages than one table holds.
const LARGE_REGION: usize = 600 * memory::FRAME_SIZE;

pub fn describe(Pair { adapter, card }: &mut Pair) {
    let vectors = adapter.msix().map(|msix| msix.entries());
    info!(
        "seen: adapter {}, with MSI-X vectors {vectors:?}",
        adapter.address()
    );
    let (address, mtu, up) = (card.address(), card.mtu(), card.link_is_up());
    info!("seen: network card {address}, with MTU {mtu}, link up: {up}");
}

pub fn check(device: &mut Device<Bar0>, report: &mut Report) {
    info!(
        "seen: BAR 0 of {} bytes",
        erdma::Machine::bar_size(device.machine())
    );
    info!("seen: {:?}", device.info());
    let start = clock::now();
    let counters = device.wait(device.counters());
    info!("seen: after {:?}, {counters:?}", clock::now() - start);
    report.expect(
        "5, 7: commands work at once after start, with MSI-X masked",
        counters.map(drop),
        Ok(()),
    );

    let deepest = QpOptions::new(MAX_SEND_WQEBBS, device.info().max_receives);
    let shapes = [
        (
            "4, 9: the smallest rings are accepted",
            QpOptions::new(1, 1),
        ),
        ("6, 10: the deepest rings are accepted", deepest),
    ];
    for (assumption, options) in shapes {
        report.expect(assumption, create_and_destroy(device, options), Ok(()));
    }
    let large = register_large_region(device);
    report.expect(
        "19: a region of over 512 scattered pages is accepted",
        large,
        Ok(()),
    );
    let flushed = Ok([Err(Fault::Flushed); 4].to_vec());
    let assumption =
        "25, 26: a QP that is stopped twice flushes its work, and unsignalled work posted later";
    report.expect(assumption, flush(device), flushed);
    if device.info().mode == Mode::RoceV2 {
        let assumption = "39: a reset QP forgets its work, and restarts both rings";
        report.expect(assumption, reset(device), Ok([7, 7]));
    }
    report.expect(
        "none of this raised an asynchronous event",
        device.poll_event(),
        None,
    );
}

fn create_and_destroy(device: &mut Device<Bar0>, options: QpOptions) -> Result<()> {
    let pd = device.create_pd()?;
    let cq = device.wait(device.create_cq(CqOptions::new(options.cq_entries())))?;
    let qp = device.wait(device.create_qp(&pd, cq.handle(), options))?;
    device.wait(device.destroy(qp))?;
    device.wait(device.destroy(cq))
}

fn register_large_region(device: &mut Device<Bar0>) -> Result<()> {
    let (pd, memory) = (
        device.create_pd()?,
        scattered(device.machine(), LARGE_REGION)?,
    );
    let region = device.wait(device.register(&pd, &memory, .., Access::all()))?;
    device.wait(device.destroy(region))
}

fn flush(device: &mut Device<Bar0>) -> Result<Vec<Result<(), Fault>>> {
    let pd = device.create_pd()?;
    let mut queues = Queues::new(device, &pd, QpOptions::new(16, 4))?;
    let qp = &mut queues.qp;
    (0..2).try_for_each(|_| qp.post_receive(Sge::EMPTY, 0))?;
    qp.ring();
    (0..2).try_for_each(|_| device.wait(qp.handle().stop(QpState::Error)))?;
    post_to_both_rings(&mut queues, 0)?;
    let next = |_| Ok(next_flushed(device, &mut queues)?.1.status());
    (0..4).map(next).collect()
}

/// Gives the tokens of the work that is flushed after a reset. That before it has another.
fn reset(device: &mut Device<Bar0>) -> Result<[u32; 2]> {
    let pd = device.create_pd()?;
    let mut queues = Queues::new(device, &pd, QpOptions::new(16, 4))?;
    device.wait(queues.qp.handle().stop(QpState::Error))?;
    post_to_both_rings(&mut queues, 1)?;
    let reset = device.wait(queues.qp.reset())?;
    queues.qp = device.wait(reset.restart(&mut queues.cq, None))?;
    device.wait(queues.qp.handle().stop(QpState::Error))?;
    post_to_both_rings(&mut queues, 7)?;
    let mut next = || next_flushed(device, &mut queues).map(|it| it.0);
    Ok([next()?, next()?])
}

fn post_to_both_rings(Queues { qp, .. }: &mut Queues, token: u32) -> Result<()> {
    qp.post_receive(Sge::EMPTY, token)?;
    Ok(qp.post_batch([Request::send(Payload::Inline(&[])).token(token)])?)
}

fn next_flushed(device: &mut Device<Bar0>, queues: &mut Queues) -> Result<(u32, Completion)> {
    let completion = within(REPLY_TIME, || {
        device.step();
        queues.cq.poll()
    });
    let completion = completion.ok_or(Error::Timeout("a flush"))?;
    Ok((queues.qp.complete(&completion)?, completion))
}

/// Memory whose pages are not adjacent, so that the adapter must be told of each.
pub fn scattered(machine: &Bar0, size: usize) -> Result<Memory> {
    // The allocator gives out the lowest frames first, so it will use the gaps between these.
    let frames = (0..2 * size.div_ceil(memory::FRAME_SIZE)).map(|_| memory::Frames::zeroed(1));
    let mut spacers: Vec<_> = frames.flatten().collect();
    spacers.retain(|frame| {
        frame
            .address()
            .is_multiple_of(2 * memory::FRAME_SIZE as u64)
    });
    Memory::allocate(machine, size)
}

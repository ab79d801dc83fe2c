//! Two QPs take turns on one send ring, for several laps of it.

use erdma::{CqOptions, Payload, QpOptions, Request, Result, Sge};
use test_kernels::Station;

use crate::link::{REPLY_TIME, hang_up, verify};

const RING_WQEBBS: usize = 16;
/// The messages that each QP sends.
const TURNS: usize = 4 * RING_WQEBBS;

/// The leader sends numbers on its QPs in turn, and the follower checks what each one receives.
pub fn take_turns(station: &mut Station, port: u16) -> Result<()> {
    let ring = (station.node.device).create_shared_send_ring(RING_WQEBBS, None)?;
    let mut ends = alloc::vec::Vec::new();
    for _ in 0..2 {
        let (device, options) = (&mut station.node.device, QpOptions::sharing(&ring, TURNS));
        let cq = device.wait(device.create_cq(CqOptions::new(options.cq_entries())))?;
        let mut qp = device.wait(device.create_qp(&station.node.pd, cq.handle(), options))?;
        (0..TURNS).try_for_each(|_| qp.post_receive(Sge::EMPTY, 0))?;
        qp.ring();
        let (connection, _) = station.meet(&qp, port, &[])?;
        ends.push((qp, cq, connection));
    }
    for number in 0..2 * TURNS as u32 {
        let (qp, cq, _) = &mut ends[number as usize % 2];
        if station.leads() {
            qp.post_batch([Request::send_with_immediate(Payload::Inline(&[]), number)])?;
        }
        let (_, completion) = station.node.complete(qp, cq, REPLY_TIME)?;
        verify(station.leads() || completion.immediate() == Some(number))?;
    }
    for (qp, _, connection) in ends {
        hang_up(station, &qp, connection);
    }
    Ok(())
}

//! The deepest QP that the device allows, on frames of which no two are adjacent.
//!
//! Both kernels write numbered records to each other, for more than a lap of every ring.

use boot::erdma::Bar0;
use boot::log::info;
use erdma::{
    Access, Cq, CqOptions, Error, MAX_SEND_WQEBBS, Memory, PAGE_SIZE, Payload, Qp, QpOptions,
    Queue, Remote, Request, Result, Sge,
};
use test_kernels::{PATIENCE, Place, Station, fragment_memory, wait_until, within};
use zerocopy::{FromBytes, IntoBytes};

/// Inline, it makes a WQE of three WQEBBs, so that WQEs start at every place in a page.
type Record = [u32; 16];
const WQEBBS_IN_A_PAGE: usize = PAGE_SIZE / 32;

pub fn exchange_in_fragmented_memory(station: &mut Station, port: u16) -> Result<()> {
    let device = &mut station.node.device;
    // What earlier tests dropped must not come back as adjacent frames afterwards.
    wait_until(|| {
        device.step();
        !device.is_busy()
    });
    let _held = fragment_memory();
    let slots = device.info().max_receives;
    let options = QpOptions::new(MAX_SEND_WQEBBS, slots);
    let cq = device.wait(device.create_cq(CqOptions::new(options.cq_entries())))?;
    let mut qp = device.wait(device.create_qp(&station.node.pd, cq.handle(), options))?;
    assert_eq!(
        (qp.send_capacity(), qp.receive_capacity()),
        (MAX_SEND_WQEBBS, slots)
    );

    let size = slots * size_of::<Record>();
    let (inbox, region) = station.node.create_buffer(size, Access::READ_SINK)?;
    (0..slots).try_for_each(|_| qp.post_receive(Sge::EMPTY, 0))?;
    qp.ring();
    let place = Place::new(region.remote(), size);
    let (connection, theirs) = station.meet(&qp, port, place.as_bytes())?;
    let mut exchange = Exchange {
        qp,
        cq,
        inbox,
        target: Place::read_from_bytes(&theirs).unwrap().start(),
        slots,
        tally: Tally::default(),
    };

    while exchange.tally.sent + exchange.tally.received <= exchange.cq.handle().entries() {
        exchange.round()?;
    }
    let tally = exchange.tally;
    assert!(tally.across_pages > 0 && tally.across_the_end > 0);
    info!(
        "{} WQEs in scattered frames: {} straddled pages, and {} the ring's end",
        tally.sent, tally.across_pages, tally.across_the_end
    );
    station.node.disconnect(connection);
    Ok(())
}

#[derive(Clone, Copy, Default)]
struct Tally {
    posted: usize,
    wqebbs: usize,
    sent: usize,
    received: usize,
    across_pages: usize,
    across_the_end: usize,
}

struct Exchange {
    qp: Qp<Bar0>,
    cq: Cq<Bar0>,
    inbox: Memory,
    target: Remote,
    slots: usize,
    tally: Tally,
}

impl Exchange {
    /// The peer is at most one round ahead, so a round may use half of the slots.
    fn round(&mut self) -> Result<()> {
        for _ in 0..self.slots / 2 {
            self.post()?;
        }
        self.qp.ring();
        while self.tally.sent.min(self.tally.received) < self.tally.posted {
            self.complete()?;
        }
        Ok(())
    }

    fn post(&mut self) -> Result<()> {
        let number = self.tally.posted;
        let (record, target) = (
            record(number),
            self.target.offset(self.offset(number) as u64),
        );
        let payload = Payload::Inline(record.as_bytes());
        let request = Request::write_with_immediate(payload, target, number as u32);
        self.qp.post(request.token(number as u32).signalled())?;

        let tally = &mut self.tally;
        let (first, last) = (tally.wqebbs, tally.wqebbs + request.wqebbs() - 1);
        tally.across_pages += last / WQEBBS_IN_A_PAGE - first / WQEBBS_IN_A_PAGE;
        tally.across_the_end += last / MAX_SEND_WQEBBS - first / MAX_SEND_WQEBBS;
        tally.wqebbs = last + 1;
        tally.posted += 1;
        Ok(())
    }

    fn complete(&mut self) -> Result<()> {
        let completion = within(PATIENCE, || self.cq.poll()).ok_or(Error::Timeout("a record"))?;
        let token = self.qp.complete(&completion)?;
        completion.status().map_err(Error::Work)?;
        if completion.queue() == Queue::Send {
            assert_eq!(token as usize, self.tally.sent);
            self.tally.sent += 1;
            return Ok(());
        }
        let number = self.tally.received;
        assert_eq!(completion.immediate(), Some(number as u32));
        assert_eq!(
            self.inbox.read_value::<Record>(self.offset(number))?,
            record(number)
        );
        self.tally.received += 1;
        self.qp.post_receive(Sge::EMPTY, 0)
    }

    fn offset(&self, number: usize) -> usize {
        number % self.slots * size_of::<Record>()
    }
}

fn record(number: usize) -> Record {
    core::array::from_fn(|word| (number << 8 | word) as u32)
}

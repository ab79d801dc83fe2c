//! A connection on the bare driver, for what the initiator will not send.

use erdma::cm::{Endpoint, Event};
use erdma::{Access, Cq, Memory, Payload, Qp, Region, Request as Work};
use erdma_model::{Function, Port};
use nvmf::wire::{Keyed, Response, Sgl};
use zerocopy::{FromZeros, IntoBytes};

use crate::harness::*;

pub const ENTRIES: u16 = 8;
const DATA_BYTES: usize = 8192;
const HOST_ENTRIES: usize = 64;

/// The only I/O queue of a controller, from a machine of its own.
pub struct RawQueue<'a> {
    pub qp: Qp<Function>,
    pub adapter: Function,
    /// The buffer that [`command`](Self::command) offers.
    pub data: Memory,
    pub data_region: Region,
    lab: &'a Lab,
    cq: Cq<Function>,
    responses: (Memory, Region),
    has_ended: bool,
    endpoint: Endpoint<Function, Port>,
    _controller: Controller,
}

impl<'a> RawQueue<'a> {
    /// Connects from 192.0.2.`number`, with room for so many `responses` in all, after Connect's.
    pub fn connect(lab: &'a Lab, number: u8, responses: usize) -> Self {
        let mut options = lab.options();
        options.host = format!("nqn.2026-12.example.host:{number}");
        let mut controller = Controller::connect_admin(&lab.host(), options.clone()).unwrap();
        controller.enable().unwrap();
        let id = controller.id;

        let adapter = lab.fabric.add_function(mac(number), 4 << 20);
        let (port, address) = (lab.fabric.port(mac(number)), [192, 0, 2, number].into());
        let mut endpoint = Endpoint::open(adapter.clone(), port, address, 24).unwrap();
        let (qp, cq) = endpoint.create_queues(HOST_ENTRIES).unwrap();
        let open = Access::LOCAL_WRITE | Access::REMOTE_READ | Access::REMOTE_WRITE;
        let (data, data_region) = endpoint.create_buffer(DATA_BYTES, open).unwrap();
        let private_data = QueueOptions::new(1, ENTRIES, id).private_data;
        (endpoint.manager.connect(qp.handle(), TARGET, &private_data)).unwrap();
        lab.until(|| {
            endpoint.step();
            matches!(
                endpoint.manager.next_event(),
                Some(Event::Established { .. })
            )
        });
        let room = endpoint.create_buffer(HOST_ENTRIES * Response::SIZE, Access::LOCAL_WRITE);
        let mut queue = Self {
            qp,
            adapter,
            data,
            data_region,
            lab,
            cq,
            responses: room.unwrap(),
            has_ended: false,
            endpoint,
            _controller: controller,
        };
        for slot in 0..=responses {
            let room = queue
                .responses
                .1
                .sge(slot * Response::SIZE..(slot + 1) * Response::SIZE);
            queue.qp.post_receive(room.unwrap(), slot as u32).unwrap();
        }
        let mut connect = nvmf::wire::ConnectData::new_zeroed();
        (connect.host_id, connect.controller_id) = (options.host_id, id.into());
        connect.subsystem_nqn[..SUBSYSTEM.len()].copy_from_slice(SUBSYSTEM.as_bytes());
        connect.host_nqn[..options.host.len()].copy_from_slice(options.host.as_bytes());
        queue.data.write(0, connect.as_bytes()).unwrap();
        queue.command(options.connect_command(1, ENTRIES, id), 1024);
        assert_eq!(queue.status(), Some(SUCCESS));
        queue
    }

    pub fn max_qps(&self) -> u32 {
        self.endpoint.device.info().max_qps
    }

    pub fn post(qp: &mut Qp<Function>, work: Work<'_>) {
        qp.post(work.signalled()).unwrap();
        qp.ring();
    }

    /// Sends the command with the id that it has, and with the first `length` bytes of the buffer.
    pub fn command(&mut self, request: Request, length: u32) {
        let (mut command, remote) = (request.command, self.data_region.remote());
        command.sgl = Sgl::keyed(Keyed {
            address: remote.address,
            length,
            key: remote.key,
            invalidate: false,
        });
        Self::post(
            &mut self.qp,
            Work::send(Payload::Inline(command.as_bytes())),
        );
    }

    /// Waits for the next response. Gives `None` if the connection ends first.
    pub fn response(&mut self) -> Option<Response> {
        let mut response = None;
        self.lab.until(|| {
            self.endpoint.step();
            while response.is_none()
                && let Some(completion) = self.cq.poll()
            {
                let slot = self.qp.complete(&completion).unwrap() as usize;
                if completion.queue() == erdma::Queue::Receive && completion.status().is_ok() {
                    response = self.responses.0.read_value(slot * Response::SIZE).ok();
                }
            }
            let event = self.endpoint.manager.next_event();
            self.has_ended |= matches!(event, Some(Event::Disconnected { .. }));
            response.is_some() || self.has_ended
        });
        response
    }

    pub fn status(&mut self) -> Option<u16> {
        self.response().map(|response| response.status.get() >> 1)
    }
}

//! Conversations with one poll group, which has no adapter, no network and no control core.
#![allow(unsafe_code)]

use alloc::{format, vec};
use core::net::Ipv4Addr;

use dma::testing::Heap;
use dma::{Domain, PAGE_SIZE, Platform, PoolOptions, Slots, Span};
use drivers::{DriveError, QueueFull};
use nvmf::wire::codes::nvm;
use nvmf::wire::{Command, Keyed, Sgl, Status};
use nvmf::{Access, Binding, Namespace, QueuePlan, Transport};
use zerocopy::{FromZeros, IntoBytes};

use super::*;
use crate::bdev::{Devices, Inventory, Layout};
use crate::channel::Channel;
use crate::config::Config;
use crate::message::NewQueue;
use crate::transport::scripted::Scripted;
use crate::transport::{Handler, tcp};

const POOL_PAGES: usize = 16;

#[derive(Clone, Default)]
struct NoAdapter(Heap);

// SAFETY: the heap keeps the promises about memory, and there is no device.
unsafe impl Machine for NoAdapter {
    fn read32(&self, _: usize) -> u32 {
        unreachable!()
    }

    unsafe fn write32(&self, _: usize, _: u32) {
        unreachable!()
    }

    unsafe fn write64(&self, _: usize, _: u64) {
        unreachable!()
    }

    fn allocate(&self, count: usize) -> Option<erdma::Frames> {
        let dma::Frames { cpu, bus, count } = self.0.allocate(count)?;
        Some(erdma::Frames { cpu, bus, count })
    }

    unsafe fn release(&self, erdma::Frames { cpu, bus, count }: erdma::Frames) {
        // SAFETY: the caller's promise.
        unsafe { self.0.release(dma::Frames { cpu, bus, count }) }
    }

    fn now(&self) -> Duration {
        Duration::ZERO
    }
}

enum NoDrive {}

// SAFETY: there is no such queue.
unsafe impl DriveQueue for NoDrive {
    unsafe fn submit(&mut self, _: &drivers::Request, _: Span<'_>) -> Result<(), QueueFull> {
        match *self {}
    }

    fn poll(&mut self, _: Duration, _: impl FnMut(u64, Result<(), DriveError>)) {}
}

/// A group with one RAM namespace. Queues 0 and 1 are one host's, and queue 2 is another's.
struct Bench {
    group: PollGroup<NoAdapter, NoDrive>,
    control: Channel<Message<NoAdapter>, Event<NoAdapter>>,
    namespace: Namespace,
}

impl Bench {
    fn new() -> Self {
        let machine = NoAdapter::default();
        let options = PoolOptions {
            unit: 1,
            min: 0,
            max_retired: 64,
        };
        let (domain, mut pools) = Domain::new(machine.clone(), 1, options).unwrap();
        let namespace = "{ id = 1, ram = '1MiB', block_size = 4096 }";
        let file = format!(
            "subsystem = [{{ nqn = 'a', allow_any_host = true, namespace = [{namespace}] }}]"
        );
        let config = Config::parse(file.as_bytes()).unwrap();
        let mut layout =
            Layout::empty(domain, 1, 0).successor(&config, &Inventory::default(), &[].into());
        while !layout.allocate().unwrap() {}
        let devices = Devices {
            pool: pools.remove(0),
            drives: Vec::new(),
        };
        let (control, to_control) = Channel::pair();
        let pollers = Pollers::new(tcp::Stack::new([0; 6], Default::default(), 1500, 0));
        let resources = Resources::new(to_control, devices, POOL_PAGES);
        let mut group = PollGroup::new(resources, pollers, None, Arc::default(), Arc::default());
        let export = layout.volume(0).unwrap();
        group.set_volume(0, export.spec(0));
        let mut bench = Self {
            group,
            control,
            namespace: export.namespace,
        };
        for queue in 0..3 {
            let plan = QueuePlan {
                queue_id: 1,
                depth: 16,
                in_capsule_bytes: 0,
                peer: Ipv4Addr::LOCALHOST.into(),
                transport: Transport::Tcp,
                service: 4420,
            };
            let new = NewQueue {
                plan,
                connection: AnyConnection::Scripted(Scripted::default()),
                slots: Slots::new(&machine, plan.depth, 64).unwrap(),
            };
            bench.tell(Message::Open(QueueId(queue), Box::new(new)));
            bench.bind(queue, Access::Full);
        }
        bench
    }

    fn tell(&mut self, message: Message<NoAdapter>) -> Option<Event<NoAdapter>> {
        while self.control.receive().is_some() {}
        self.control.send(message);
        self.turn();
        core::iter::from_fn(|| self.control.receive()).last()
    }

    fn turn(&mut self) {
        self.group.step(Duration::ZERO);
    }

    fn bind(&mut self, queue: u16, access: Access) {
        let binding = Binding {
            namespaces: Some(
                [Namespace {
                    access,
                    ..self.namespace
                }]
                .into(),
            ),
            host: u32::from(1 + queue / 2),
            host_name: u64::from(1 + queue / 2),
            entries: 16,
            flow_control: true,
            write_cache: false,
            retry_delay: false,
        };
        self.tell(Message::Queue(QueueId(queue), QueueMessage::Bind(binding)));
    }

    fn host(&mut self, queue: u16) -> &mut Scripted<NoAdapter> {
        match &mut self
            .group
            .queues
            .get(QueueId(queue))
            .unwrap()
            .qpair
            .connection
        {
            AnyConnection::Scripted(host) => host,
            _ => panic!("it has stopped"),
        }
    }

    /// Sends a command whose id is its slot, and gives the state that it comes to.
    fn send(&mut self, (queue, slot): (u16, u16), opcode: u8, start: u32, blocks: u32) -> State {
        let mut command = Command::new_zeroed();
        (command.opcode, command.flags) = (opcode, Command::USES_SGL);
        (command.id, command.namespace) = (slot.into(), 1.into());
        (command.dwords[0], command.dwords[2]) = (start.into(), (blocks - 1).into());
        let length = blocks * PAGE_SIZE as u32;
        command.sgl = Sgl::keyed(Keyed {
            address: 0,
            length,
            key: 0,
            invalidate: false,
        });
        let queue = self.group.queues.get(QueueId(queue)).unwrap();
        queue.qpair.slots.write(slot, 0, command.as_bytes());
        self.group.shared.capsule(queue, slot, 0);
        queue.requests[usize::from(slot)].state
    }

    /// Answers the queue's oldest fetch with `byte` throughout.
    fn give(&mut self, queue: u16, byte: u8) {
        let (slot, mut sink) = self.host(queue).fetches.remove(0);
        sink.write(0, &vec![byte; sink.len()]);
        let queue = self.group.queues.get(QueueId(queue)).unwrap();
        self.group.shared.data(queue, slot, sink, true);
        (0..4).for_each(|_| self.turn());
    }

    /// Takes the queue's oldest reply: its status, and the first byte of each block.
    fn take(&mut self, queue: u16) -> (u16, Vec<u8>) {
        let (response, payload) = self.host(queue).replies.remove(0);
        let mut bytes = Vec::new();
        if let Some(payload) = payload {
            bytes.resize(payload.len(), 0);
            payload.span().read(0, &mut bytes);
            self.group.shared.sent(payload);
        }
        (
            Status::from_bits(response.status.get() >> 1).code(),
            bytes.into_iter().step_by(PAGE_SIZE).collect(),
        )
    }

    fn read(&mut self, queue: u16, blocks: u32) -> Vec<u8> {
        assert_eq!(self.send((queue, 15), nvm::READ, 0, blocks), State::Free);
        self.take(queue).1
    }
}

#[test]
fn a_newer_write_passes_its_hosts_older_one_and_no_other_hosts() {
    for (newer, expected) in [(1, [1, 2, 1]), (2, [1, 1, 1])] {
        let mut bench = Bench::new();
        assert_eq!(bench.send((0, 0), nvm::WRITE, 0, 3), State::Fetching);
        bench.send((newer, 0), nvm::WRITE, 1, 1);
        bench.give(newer, 2);
        assert_eq!(bench.take(newer).0, 0);
        bench.give(0, 1);
        assert_eq!(bench.take(0).0, 0);
        assert_eq!(bench.read(0, 3), expected);
    }
}

#[test]
fn a_host_past_its_share_waits_and_another_does_not() {
    let mut bench = Bench::new();
    let states = [0, 1, 2].map(|slot| bench.send((0, slot), nvm::WRITE, 0, 4));
    assert_eq!(
        states,
        [State::Fetching, State::Fetching, State::AwaitingShare]
    );
    assert_eq!(bench.read(2, 16), [0; 16]);
    bench.give(0, 1);
    assert_eq!(bench.host(0).fetches.len(), 2);
}

#[test]
fn a_read_that_waits_for_the_transport_keeps_the_bytes_of_its_time() {
    let mut bench = Bench::new();
    bench.host(0).is_full = true;
    assert_eq!(bench.send((0, 0), nvm::READ, 0, 1), State::AwaitingReply);
    bench.send((2, 0), nvm::WRITE, 0, 1);
    bench.give(2, 7);
    bench.host(0).is_full = false;
    bench.bind(0, Access::Full);
    assert_eq!(bench.take(0), (0, vec![0]));
    assert_eq!(bench.read(0, 1), [7]);
}

#[test]
fn a_write_that_loses_access_or_is_aborted_before_its_data_changes_nothing() {
    let mut bench = Bench::new();
    for queue in [0, 1] {
        bench.send((queue, 3), nvm::WRITE, 0, 1);
    }
    bench.bind(0, Access::WriteReserved);
    bench.give(0, 1);
    assert_eq!(bench.take(0).0, Status::RESERVATION_CONFLICT.code());
    let abort = QueueMessage::Abort {
        command_id: 3,
        ticket: 9,
    };
    let answer = bench.tell(Message::Queue(QueueId(1), abort));
    assert!(matches!(answer, Some(Event::Aborted(9, true))));
    assert_eq!(bench.take(1).0, Status::ABORT_REQUESTED.code());
    assert_eq!(bench.read(2, 1), [0]);
    assert_eq!(bench.group.shared.accounts.pages_held(), 0);
}

#[test]
fn a_queue_that_stops_gives_back_all_that_it_was_charged() {
    let mut bench = Bench::new();
    for (slot, opcode) in (0..).zip([nvm::READ, nvm::WRITE, nvm::WRITE, nvm::READ]) {
        bench.send((0, slot), opcode, 0, 3);
    }
    let Some(Event::Stopped(id, connection)) = bench.tell(Message::Stop(QueueId(0))) else {
        panic!("it goes on");
    };
    let AnyConnection::Scripted(Scripted {
        fetches, replies, ..
    }) = *connection
    else {
        panic!("it is another's");
    };
    let buffers =
        (fetches.into_iter().map(|it| it.1)).chain(replies.into_iter().flat_map(|it| it.1));
    let answer = bench.tell(Message::Release(id, buffers.collect()));
    assert!(matches!(answer, Some(Event::Closed(QueueId(0)))));
    assert_eq!(bench.group.shared.accounts.pages_held(), 0);
}

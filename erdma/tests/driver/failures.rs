//! Every allocation fails, and every command is refused or goes unanswered, one at a time.

use crate::rig::*;
use erdma::{CqOptions, Device, DeviceOptions, Error, Event, Memory, QpOptions, QpState};
use erdma::{Path, Pool, PoolOptions, Result};
use erdma_model::{CommandFault, Commands, Function};
use std::time::Duration;

const FAULTS: [CommandFault; 3] = [
    CommandFault::Refuse,
    CommandFault::Ignore,
    CommandFault::LoseAnswer,
];

fn options() -> DeviceOptions {
    let mut options = DeviceOptions::default();
    options.command_timeout = Duration::from_millis(50);
    options.event_queues = 2;
    options.extended_doorbells = true;
    options
}

/// Creates one object of each kind, with every form of table, and sends every other command.
fn exercise(node: &mut Node) -> Result<()> {
    let function = node.function.clone();
    node.run(|device, _| device.set_mtu(9000))?;
    node.run(|device, _| device.counters())?;
    let cq = node.run(|device, _| device.create_cq(CqOptions::new(4096)))?;
    let qp = node.qp(&cq, QpOptions::new(1024, 1024))?;
    let ring = node.device.create_shared_send_ring(1024, None)?;
    let sharer = node.qp(&cq, QpOptions::sharing(&ring, 1))?;
    let _pool = Pool::new(function.clone(), PoolOptions::new(1, 2, 2))?;
    let memory = Memory::allocate(&function, 8 * 4096)?;
    let region = node.run(|device, pd| device.register(pd, &memory, .., ALL))?;
    let fast = node.run(|device, pd| device.create_fast_region(pd, 8))?;
    // SAFETY: no QP here has a peer.
    let dma = node.run(|device, pd| unsafe { device.create_dma_region(pd, ALL) })?;
    let [local, peer] = ["192.0.2.1:1", "192.0.2.2:2"].map(|it| it.parse().unwrap());
    let path = Path::new(local, peer, sharer.handle().cookie());
    node.run(|_, _| qp.handle().connect(&path))?;
    node.run(|_, _| qp.handle().stop(QpState::Error))?;
    node.run(|device, _| device.destroy(qp))?;
    node.run(|device, _| device.destroy(sharer))?;
    node.run(|device, _| device.destroy(cq))?;
    node.run(|device, _| device.destroy(region))?;
    node.run(|device, _| device.destroy(fast))?;
    node.run(|device, _| device.destroy(dma))
}

fn assert_nothing_left(function: &Function) {
    assert_eq!(function.frames_in_use(), 0);
    assert_eq!(function.objects(), Default::default());
}

/// Fails each allocation of `work` in turn. Returns how many it makes.
fn fail_each_allocation(node: &mut Node, mut work: impl FnMut(&mut Node) -> Result<()>) -> u64 {
    let before = node.census();
    for nth in 0.. {
        let first = node.function.allocations();
        node.function.fail_allocation(Some(nth));
        let outcome = work(node);
        node.settle();
        assert_eq!(node.census(), before, "allocation {nth}");
        if node.function.allocations() - first <= nth {
            node.function.fail_allocation(None);
            assert_eq!(outcome, Ok(()));
            return nth;
        }
        assert_eq!(outcome, Err(Error::OutOfMemory), "allocation {nth}");
    }
    unreachable!()
}

#[test]
fn each_allocation_of_each_object_can_fail() {
    let fabric = Strict::new();
    let mut node = Node::open(fabric.function(1), options());
    node.function.fragment();
    assert!(fail_each_allocation(&mut node, exercise) > 70);

    let large = node.memory(1100 * 4096);
    let register = |node: &mut Node| {
        node.run(|it, pd| it.register(pd, &large, .., ALL))
            .map(drop)
    };
    assert_eq!(fail_each_allocation(&mut node, register), 3 + 1);

    // Enough QPs for their doorbell records to need a second page.
    let cq = node.cq(256);
    let many = |node: &mut Node| {
        let qps = (0..40).map(|_| node.qp(&cq, QpOptions::new(4, 1)));
        qps.collect::<Result<Vec<_>>>().map(drop)
    };
    assert_eq!(fail_each_allocation(&mut node, many), 2 * 40 + 1);
}

#[test]
fn each_command_can_fail() {
    let fabric = Strict::new();
    let function = fabric.function(1);
    for fault in FAULTS {
        let mut failed = Vec::new();
        for nth in 0.. {
            let mut node = Node::open(function.clone(), options());
            let before = node.census();
            function.fail_commands(Commands::Nth(nth), fault);
            let outcome = exercise(&mut node);
            node.settle();
            match outcome {
                Ok(()) => assert_eq!(node.census(), before),
                Err(Error::Refused { command, .. }) if fault == CommandFault::Refuse => {
                    // What the adapter would not destroy is held until the reset.
                    assert_eq!(
                        node.census() == before,
                        !command.starts_with("De"),
                        "{command}"
                    );
                    failed.push(command);
                }
                Err(Error::Timeout(command)) if fault != CommandFault::Refuse => {
                    assert_eq!(node.device.poll_event(), Some(Event::Unresponsive));
                    assert_eq!(node.run(|it, _| it.set_mtu(1500)), Err(Error::Unresponsive));
                    failed.push(command);
                }
                Err(error) => panic!("{fault:?} of command {nth}: {error}"),
            }
            function.clear_faults();
            node.device.close().unwrap();
            assert_nothing_left(&function);
            if outcome.is_ok() {
                break;
            }
        }
        assert_eq!(failed.len(), 17, "{fault:?}: {failed:?}");
    }
}

#[test]
fn each_step_of_opening_can_fail() {
    let fabric = Strict::new();
    let function = fabric.function(1);
    let failures = |inject: &dyn Fn(u64)| {
        let fails = |&nth: &u64| {
            inject(nth);
            let failed = Device::open(function.clone(), options()).is_err();
            function.clear_faults();
            function.fail_allocation(None);
            assert_nothing_left(&function);
            failed
        };
        (0..20).filter(fails).count()
    };
    assert_eq!(failures(&|nth| function.fail_allocation(Some(nth))), 7);
    for fault in FAULTS {
        // The two commands that tune the transport may be refused.
        let expected = if fault == CommandFault::Refuse { 6 } else { 8 };
        let inject = |nth| function.fail_commands(Commands::Nth(nth), fault);
        assert_eq!(failures(&inject), expected);
    }
}

#[test]
fn an_adapter_that_is_absent_or_deaf_is_reported() {
    let fabric = Strict::new();
    let function = fabric.function(1);
    let open = || Device::open(function.clone(), options()).err();
    function.power_off();
    assert!(matches!(open(), Some(Error::Garbage(_))));
    function.power_on();
    function.ignore_control();
    assert!(matches!(open(), Some(Error::Timeout(_))));
    assert_nothing_left(&function);
}

#[test]
fn after_a_failed_reset_nothing_that_the_adapter_knows_is_freed() {
    let fabric = Strict::new();
    let mut node = fabric.node(1);
    let objects = (node.end(QpOptions::new(4, 1)), node.buffer(4096, ALL));
    let frames = node.function.frames_in_use();
    node.function.ignore_control();
    assert_eq!(
        node.device.close(),
        Err(Error::Timeout("the adapter to reset"))
    );
    drop((objects, node.pd));
    assert_eq!(node.function.frames_in_use(), frames);
}

#[test]
fn an_unanswered_command_keeps_its_memory_until_the_reset() {
    let fabric = Strict::new();
    let mut node = Node::open(fabric.function(1), options());
    fabric
        .0
        .configure(|settings| settings.defer_commands = true);
    assert_eq!(
        node.run(|it, _| it.counters()),
        Err(Error::Timeout("GetStats"))
    );
    // The late answer writes to its buffer, which the model checks is still allocated.
    fabric.0.run();
    node.device.step();
    node.device.close().unwrap();
    assert_nothing_left(&node.function);
}

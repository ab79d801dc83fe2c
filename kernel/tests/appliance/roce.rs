//! What differs when the adapter is in RoCEv2 mode. The simulation runs all the rest in it too.

use erdma_model::Crash;
use initiator::{Error, QueueOptions, State};

use crate::harness::*;

fn start(cores: usize) -> Lab {
    Setup {
        is_roce: true,
        ..Setup::standard(cores, "")
    }
    .start()
}

#[test]
fn a_host_is_served_or_told_why_not_and_leaves_nothing_behind() {
    let lab = start(3);
    let before = lab.holdings();
    let mut controller = lab.connect_queues(2, 32);
    for namespace in [RAM, FULL] {
        let data = namespace.pattern(1, 64);
        controller.io[0].ok(namespace.write(0, &data));
        assert_same(&controller.io[1].data(namespace.read(0, 64)), &data);
    }
    assert_rejects_too_deep_a_queue(&lab.host());
    drop(controller);
    lab.assert_returns_to(before);
}

/// The reason has to get through the padded private data.
pub fn assert_rejects_too_deep_a_queue(host: &Host) {
    let too_deep = Queue::open(host, TARGET, &QueueOptions::new(0, 129, 0));
    let Err(Error::Rejected(reason)) = too_deep else {
        panic!("it was not refused");
    };
    assert_eq!(reason[..4], [0, 0, 4, 0]);
}

#[test]
fn hosts_hear_of_an_adapter_s_reset_and_are_served_again() {
    for cores in [1, 3] {
        let lab = start(cores);
        let before = lab.holdings();
        let faults: [&dyn Fn(); 2] = [
            &|| lab.adapter.crash(Crash::Reported),
            // The connection manager's.
            &|| lab.adapter.break_cq(1),
        ];
        for (resets, fault) in (1..).zip(faults) {
            let controller = lab.connect();
            fault();
            lab.until(|| matches!(controller.admin.state(), State::Closed(_)));
            lab.assert_returns_to(before);
            assert_eq!(lab.control().adapter_resets(), resets);
        }
        lab.connect().io[0].ok(RAM.read(0, 1));
    }
}

#[test]
fn any_read_depth_is_accepted_and_kept_to() {
    // Where a request has the reads that its sender serves, and those that it issues.
    const DEPTHS_AT: [usize; 2] = [24 + 35, 24 + 39];
    for (depth, most_keys) in [(0, 1), (1, 1), (3, 3), (16, 16), (128, 64)] {
        let lab = start(2);
        let mut options = lab.options();
        options.io_entries = 128;
        let mut controller = Controller::connect_admin(&lab.host(), options).unwrap();
        controller.enable().unwrap();
        let before = lab.adapter.objects().mrs;
        for offset in DEPTHS_AT {
            lab.host_adapter().edit_datagram(offset, depth);
        }
        controller.connect_io_queues().unwrap();
        let io = &mut controller.io[0];
        for _ in 0..20 {
            let written = io.together((0..127).map(|at| RAM.write(at, &RAM.pattern(at, 1))));
            assert!(written.iter().all(|reply| status_of(reply) == SUCCESS));
        }
        // Each read needs a key, and the one other region is that of the receive buffers.
        assert_eq!(lab.adapter.objects().mrs - before - 1, most_keys);
    }
}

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
    let too_deep = Queue::open(&lab.host(), TARGET, &QueueOptions::new(0, 33, 0));
    let Err(Error::Rejected(reason)) = too_deep else {
        panic!("it was not refused");
    };
    assert_eq!(reason[..4], [0, 0, 4, 0]);
    drop(controller);
    lab.assert_returns_to(before);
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

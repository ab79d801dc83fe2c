//! Hosts whose driver is in Alibaba's compatibility mode, beside iWARP hosts.

use std::cell::Cell;
use std::rc::Rc;

use erdma_model::Crash;
use initiator::State;

use crate::harness::*;
use crate::roce::assert_rejects_too_deep_a_queue;

fn add_gpu_host(lab: &Lab, number: u8) -> Host {
    let host = lab.add_host(number);
    host.use_compatibility_mode();
    host
}

fn is_datagram(frame: &[u8]) -> bool {
    frame.get(23) == Some(&17) && frame[36..38] == 4791u16.to_be_bytes()
}

#[test]
fn both_kinds_of_host_are_served_on_one_port_at_once_and_leave_nothing_behind() {
    let lab = Lab::standard();
    let before = lab.holdings();
    let datagrams = Rc::new(Cell::new(0));
    let seen = datagrams.clone();
    lab.lose(move |frame| {
        seen.set(seen.get() + usize::from(is_datagram(frame)));
        false
    });
    // The greater address gives a connection's ports, and the appliance's is between these two.
    // All three hosts have the same QP numbers.
    let hosts = [lab.host(), add_gpu_host(&lab, 2), add_gpu_host(&lab, 20)];
    let mut controllers = hosts
        .each_ref()
        .map(|it| Lab::connect_from(it, lab.options()));
    assert_eq!(datagrams.get(), 4, "one reply for each queue of a GPU host");
    for namespace in [RAM, FULL] {
        for writer in 0..3 {
            let data = namespace.pattern(writer as u64, 64);
            controllers[writer].io[0].ok(namespace.write(0, &data));
            for reader in &mut controllers {
                assert_same(&reader.io[0].data(namespace.read(0, 64)), &data);
            }
        }
    }
    assert_rejects_too_deep_a_queue(&hosts[1]);
    drop(controllers);
    lab.assert_returns_to(before);
}

#[test]
fn a_host_connects_through_losses_and_hears_of_an_adapter_s_reset() {
    let lab = Setup::standard(1, "").start();
    let (before, host) = (lab.holdings(), add_gpu_host(&lab, 2));
    let mut count = 0;
    lab.lose(move |frame| {
        count += usize::from(is_datagram(frame));
        is_datagram(frame) && count % 2 == 1
    });
    let controller = Lab::connect_from(&host, lab.options());
    lab.adapter.crash(Crash::Reported);
    lab.until(|| matches!(controller.admin.state(), State::Closed(_)));
    lab.assert_returns_to(before);
    Lab::connect_from(&host, lab.options()).io[0].ok(RAM.read(0, 1));
}

#[test]
fn a_request_that_names_a_connected_qp_ends_no_connection() {
    let lab = Lab::standard();
    lab.host().use_compatibility_mode();
    let (idle, mut options) = (lab.adapter.objects().qps, lab.options());
    options.keep_alive = 5000;
    let lost = lab.connect_with(options);
    let qps = lab.adapter.objects().qps;
    // Its new requests look just like forged ones.
    lab.restart_host(lost);
    lab.host().use_compatibility_mode();
    assert!(Controller::connect_admin(&lab.host(), lab.options()).is_err());
    lab.pass(seconds(1));
    assert_eq!(lab.adapter.objects().qps, qps);
    lab.pass(seconds(6));
    lab.until(|| lab.adapter.objects().qps == idle);
    lab.connect().io[0].ok(RAM.read(0, 1));
}

#[test]
fn qp_numbers_avoid_1_and_differ_after_a_reset_and_a_restart() {
    let mut lab = Setup::standard(1, "").start();
    let mut numbers = Vec::new();
    for round in 0..6 {
        let controller = Lab::connect_from(&add_gpu_host(&lab, 20 + round), lab.options());
        numbers.extend(lab.adapter.qp_numbers());
        if round % 2 == 0 {
            lab.adapter.crash(Crash::Reported);
            lab.until(|| matches!(controller.admin.state(), State::Closed(_)));
            lab.pass(seconds(1));
        } else {
            drop(controller);
            lab = lab.power_cycle();
        }
    }
    numbers.sort_unstable();
    assert_eq!(numbers.len(), 12);
    assert!(
        numbers[0] > 1 && numbers.is_sorted_by(|a, b| a < b),
        "{numbers:?}"
    );
}

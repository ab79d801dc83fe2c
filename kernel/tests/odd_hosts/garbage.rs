//! An adapter that talks nonsense to the whole appliance.

use erdma_model::Inbox;
use fastrand::Rng;

use crate::bystander::Bystander;
use crate::harness::*;

const SEND: u8 = 0;
const RECEIVE: u8 = 1;

/// Writes the same completion into every completion queue.
fn claim(lab: &Lab, qp: u32, queue: u8, index: u32) {
    let mut entry = [0; 32];
    entry[2] = queue;
    entry[4..8].copy_from_slice(&index.to_be_bytes());
    entry[8..12].copy_from_slice(&qp.to_be_bytes());
    for cq in lab.adapter.cq_numbers() {
        assert!(lab.adapter.inject_entry(Inbox::Completions(cq), entry));
    }
}

#[test]
fn a_completion_for_no_queue_pair_disturbs_nobody() {
    let lab = Lab::standard();
    let mut bystander = Bystander::new(&lab);
    let (before, mut rng) = (lab.holdings(), Rng::with_seed(lab.setup.seed));
    let unused = lab.adapter.qp_numbers().last().unwrap() + 1;
    for qp in [0, unused, 0xffff, 0xff_ffff, 1 << 24 | 1, u32::MAX] {
        for _ in 0..20 {
            claim(&lab, qp, rng.u8(..3), rng.u32(..) >> rng.u32(..32));
        }
        bystander.assert_undisturbed(&lab);
    }
    assert_eq!(lab.holdings(), before);
}

#[test]
fn a_completion_of_no_send_is_skipped_and_logged() {
    let lab = Lab::standard();
    let mut controller = lab.connect();
    let qp = *lab.adapter.qp_numbers().last().unwrap();
    for (queue, index) in [(SEND, 0), (SEND, 0), (SEND, 999), (7, 1)] {
        controller.io[0].ok(FULL.read(0, 1));
        lab.turns(20);
        claim(&lab, qp, queue, index);
        lab.turns(20);
    }
    controller.io[0].ok(FULL.read(0, 1));
    assert!(console().contains("skipped a completion that names no send"));
    assert!(!console().contains("dropped a connection"));
}

#[test]
fn a_completion_of_no_receive_ends_that_connection_alone() {
    let lab = Lab::standard();
    let mut bystander = Bystander::new(&lab);
    let before = lab.holdings();
    for index in [0, !0] {
        let mut controller = lab.connect();
        controller.io[0].ok(FULL.read(0, 1));
        lab.turns(20);
        claim(
            &lab,
            *lab.adapter.qp_numbers().last().unwrap(),
            RECEIVE,
            index,
        );
        lab.until(|| controller.io[0].poll().is_err());
        assert!(console().contains("dropped a connection from 192.0.2.1:"));
        controller.admin.ok(keep_alive());
        bystander.assert_undisturbed(&lab);
        drop(controller);
        lab.until(|| lab.holdings() == before);
    }
}

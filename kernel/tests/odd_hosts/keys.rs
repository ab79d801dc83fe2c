//! A key opens one command's buffer to one connection, while that command's data is fetched.

use erdma::{Payload, Remote, Request as Work};

use crate::bystander::Bystander;
use crate::harness::*;
use crate::raw::RawQueue;

const DATA: [u8; 4096] = [0x11; 4096];
const INTRUSION: [u8; 64] = [0x66; 64];

/// Sends a write, and stops the world where the appliance has just posted its fetch.
fn begin_write(lab: &Lab, queue: &mut RawQueue<'_>) {
    queue.data.write(0, &DATA).unwrap();
    queue.command(RAM_4K.write(0, &DATA), DATA.len() as u32);
    lab.fabric.run();
    lab.control().step(lab.fabric.time());
}

/// Lets the adapter register the fetch's key, and gives that.
fn open_key(lab: &Lab) -> Remote {
    assert_eq!(lab.adapter.valid_keys(), []);
    lab.fabric.step();
    let [(key, address, 4096)] = lab.adapter.valid_keys()[..] else {
        panic!("the keys are {:?}", lab.adapter.valid_keys());
    };
    Remote { address, key }
}

/// Does a whole write, and gives the key that it had.
fn used_key(lab: &Lab, queue: &mut RawQueue<'_>) -> Remote {
    begin_write(lab, queue);
    let key = open_key(lab);
    assert_eq!(queue.status(), Some(SUCCESS));
    key
}

/// The key of the queue's next write, guessed from two before it.
fn next_key(lab: &Lab, queue: &mut RawQueue<'_>) -> Remote {
    let [first, second] = [(); 2].map(|()| used_key(lab, queue));
    assert_ne!(first.key, second.key, "a key must not come back at once");
    Remote {
        key: 2 * second.key - first.key,
        ..second
    }
}

fn write_to(queue: &mut RawQueue<'_>, target: Remote) {
    RawQueue::post(
        &mut queue.qp,
        Work::write(Payload::Inline(&INTRUSION), target),
    );
}

fn read_from(queue: &mut RawQueue<'_>, source: Remote) {
    RawQueue::post(
        &mut queue.qp,
        Work::read(queue.data_region.sge(..64).unwrap(), source),
    );
}

fn invalidate(queue: &mut RawQueue<'_>, target: Remote) {
    RawQueue::post(
        &mut queue.qp,
        Work::send_with_invalidate(Payload::Inline(&[0; 64]), target.key),
    );
}

#[track_caller]
fn assert_refused(mut queue: RawQueue<'_>) {
    assert_eq!(queue.status(), None);
    assert_eq!(queue.adapter.counters().remote_faults, 1);
}

fn one_core() -> Lab {
    Setup::standard(1, "").start()
}

/// Shows that the other tests aim well: the same access, at the same moment, is let in.
#[test]
fn a_key_works_for_its_own_connection_while_its_command_runs() {
    let lab = one_core();
    let mut queue = RawQueue::connect(&lab, 20, 8);
    let key = next_key(&lab, &mut queue);
    begin_write(&lab, &mut queue);
    write_to(&mut queue, key);
    assert_eq!(open_key(&lab), key);
    assert_eq!(queue.status(), Some(SUCCESS));
    assert_eq!(queue.adapter.counters().remote_faults, 0);
}

#[test]
fn a_key_is_refused_once_its_command_has_ended() {
    let lab = one_core();
    let mut bystander = Bystander::new(&lab);
    for (number, during_the_next) in [(20, false), (21, true)] {
        let mut queue = RawQueue::connect(&lab, number, 8);
        let stale = used_key(&lab, &mut queue);
        assert_eq!(lab.adapter.valid_keys(), []);
        if during_the_next {
            begin_write(&lab, &mut queue);
        }
        write_to(&mut queue, stale);
        assert_refused(queue);
        bystander.assert_undisturbed(&lab);
    }
}

#[test]
fn a_live_key_of_another_host_is_refused() {
    let lab = one_core();
    let mut owner = RawQueue::connect(&lab, 20, 16);
    for (number, access) in (21..).zip([write_to, read_from, invalidate]) {
        let mut stranger = RawQueue::connect(&lab, number, 1);
        let key = next_key(&lab, &mut owner);
        begin_write(&lab, &mut owner);
        access(&mut stranger, key);
        assert_eq!(open_key(&lab), key);
        lab.fabric.step();
        assert_eq!(stranger.adapter.counters().remote_faults, 1);
        assert_eq!(lab.adapter.valid_keys().len(), 1, "the key was live");
        assert_eq!(owner.status(), Some(SUCCESS));
        assert_refused(stranger);
    }
    assert_same(&lab.connect().io[0].data(RAM_4K.read(0, 1)), &DATA);
}

#[test]
fn a_live_key_gives_no_stale_bytes_and_reaches_no_further_than_its_buffer() {
    let lab = one_core();
    let past_the_end =
        |queue: &mut RawQueue<'_>, key: Remote| write_to(queue, key.offset(4096 - 63));
    for (number, access) in (20..).zip([read_from, past_the_end]) {
        let mut queue = RawQueue::connect(&lab, number, 8);
        let key = next_key(&lab, &mut queue);
        begin_write(&lab, &mut queue);
        access(&mut queue, key);
        assert_eq!(open_key(&lab), key);
        assert_refused(queue);
        lab.turns(100);
    }
}

#[test]
fn no_key_is_open_unless_data_is_being_fetched() {
    let lab = Lab::standard();
    let io = &mut lab.connect().io[0];
    lab.full_drive().stall();
    for request in [FULL.write(0, &DATA), FULL.read(0, 8), RAM.read(0, 64)] {
        io.submit(request).unwrap();
    }
    lab.until(|| lab.full_drive().outstanding() == 2);
    assert_eq!(lab.adapter.valid_keys(), []);
}

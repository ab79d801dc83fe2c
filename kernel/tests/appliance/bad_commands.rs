//! A bad command gets its status, and harms no other.

use fastrand::Rng;
use nvmf::wire::{Keyed, Sgl};

use crate::harness::*;

const SGL_TYPE: u16 = 0x011 | DO_NOT_RETRY;
const SGL_OFFSET: u16 = 0x016 | DO_NOT_RETRY;

fn sgl_of_type(kind: u8) -> Sgl {
    Sgl {
        address: 0.into(),
        rest: (u64::from(kind) << 56 | 512).into(),
    }
}

fn bad_io_commands(on: Namespace) -> Vec<(Request, u16)> {
    let write = on.write(0, &[0xbb; 512]);
    let in_capsule = write.clone().carried(Carriage::InCapsule);
    vec![
        (Request::new(0x7e).namespace(on.id), INVALID_OPCODE),
        (
            Request::new(0x81).namespace(on.id).send([0; 512]),
            INVALID_OPCODE,
        ),
        (Request::get_property(CSTS), INVALID_OPCODE),
        (write.clone().namespace(0), INVALID_NAMESPACE),
        (write.clone().namespace(u32::MAX), INVALID_NAMESPACE),
        (on.flush().namespace(1 << 20), INVALID_NAMESPACE),
        (write.clone().flags(0x00), INVALID_FIELD),
        (write.clone().flags(0x43), INVALID_FIELD),
        (on.read(0, 2049), INVALID_FIELD),
        (on.read(0, 1).claim(0), SGL_LENGTH),
        (on.read(0, 2).receive(512), SGL_LENGTH),
        (on.read(0, 1).receive(1024), SGL_LENGTH),
        (write.clone().claim(511), SGL_LENGTH),
        (in_capsule.clone().send([0xbb; 256]).claim(512), SGL_LENGTH),
        (on.deallocate(&[(0, 1), (1, 1)]).claim(16), SGL_LENGTH),
        (
            in_capsule.clone().forge(Sgl::in_capsule(4096, 512)),
            SGL_OFFSET,
        ),
        (
            in_capsule.forge(Sgl::in_capsule(u64::MAX - 3, 512)),
            SGL_OFFSET,
        ),
        (write.clone().forge(sgl_of_type(0x00)), SGL_TYPE),
        (write.clone().forge(sgl_of_type(0x20)), SGL_TYPE),
        (write.forge(sgl_of_type(0x5a)), SGL_TYPE),
    ]
}

#[test]
fn a_bad_io_command_fails_between_good_ones() {
    let lab = Lab::standard();
    let io = &mut lab.connect().io[0];
    for namespace in [RAM, BASIC] {
        let data = namespace.pattern(1, 16);
        io.ok(namespace.write(0, &data));
        for (bad, status) in bad_io_commands(namespace) {
            let command = bad.command;
            let replies = io.together([namespace.write(16, &data), bad, namespace.read(0, 16)]);
            assert_eq!(
                Vec::from_iter(replies.iter().map(status_of)),
                [SUCCESS, status, SUCCESS],
                "{command:?}"
            );
            assert!(replies[1].data.iter().all(|&byte| byte == Reply::UNTOUCHED));
            assert_same(&replies[2].data, &data);
        }
    }
}

#[test]
fn a_bad_admin_command_gets_its_status() {
    let lab = Lab::standard();
    let admin = &mut lab.connect().admin;
    for (bad, status) in [
        (Request::new(0xc1).send(vec![0; 1 << 20]), INVALID_OPCODE),
        (Request::fabrics(0x7e), INVALID_OPCODE),
        (identify_controller().flags(0x41), INVALID_FIELD),
        (identify_controller().flags(0x00), INVALID_FIELD),
        (identify_controller().receive(4092), SGL_LENGTH),
        (identify_controller().receive(8192), SGL_LENGTH),
        (identify_controller().claim(0), SGL_LENGTH),
        (identify_controller().forge(sgl_of_type(0x30)), SGL_TYPE),
        (accept_retry_delays().send([1; 4]), SGL_LENGTH),
    ] {
        assert_eq!(admin.status(bad.clone()), status, "{:?}", bad.command);
    }
    admin.ok(identify_controller());
}

#[test]
fn a_broken_transfer_ends_its_own_connection_alone() {
    let lab = Lab::standard();
    let mut controller = lab.connect_queues(2, 32);
    let unknown_key = Sgl::keyed(Keyed {
        address: 0,
        length: 4096,
        key: 0x7777_7700,
        invalidate: true,
    });
    let ways: [&dyn Fn(&mut Queue); 4] = [
        &|queue| drop(queue.post(RAM_4K.write(0, &[1; 4096]).forge(unknown_key))),
        &|queue| drop(queue.post(RAM_4K.write(0, &[1; 8192]).send([1; 4096]).claim(8192))),
        &|queue| drop(queue.post(FULL.read(0, 1).forge(unknown_key))),
        &|queue| drop(queue.post_raw(&[1; 63])),
    ];
    for (index, way) in ways.into_iter().enumerate() {
        println!("way {index}");
        let victim = &mut controller.io[1];
        way(victim);
        victim.ring();
        lab.until(|| victim.poll().is_err());
        // The model blames whoever used the key, but it was this host that named it.
        lab.adapter.take_violations();
        assert!(controller.io[0].data(RAM_4K.read(0, 2)).is_zero());
        controller.io.pop();
        controller.connect_io_queue(2).unwrap();
    }
}

/// Mostly small values, so that commands get past their first checks.
fn random_command(rng: &mut Rng, opcodes: &[u8]) -> Request {
    let mut request = Request::new(*rng.choice(opcodes).unwrap()).namespace(rng.u32(..11));
    for dword in &mut request.command.dwords {
        *dword = [
            0,
            0,
            0,
            0,
            rng.u32(..8),
            rng.u32(..8),
            rng.u32(..0x90),
            rng.u32(..) & !0xff00,
        ][rng.usize(..8)]
        .into();
    }
    let length = [0, 0, 32, 512, 512, 4096, 4096, rng.usize(..9000)][rng.usize(..8)];
    let sparse = |_| if rng.u8(..64) == 0 { rng.u8(..) } else { 0 };
    match (length, request.command.opcode & 1) {
        (0, _) => request,
        (_, 0) => request.receive(length),
        _ => request.send(Vec::from_iter((0..length).map(sparse))),
    }
}

#[test]
fn every_random_command_is_answered() {
    let lab = Lab::standard();
    let before = lab.holdings();
    let mut controller = lab.connect();
    let mut rng = Rng::with_seed(1);
    let queues = [
        (
            &mut controller.io[0],
            &[0x00, 0x01, 0x02, 0x04, 0x05, 0x08, 0x09, 0x0c, 0x19, 0x7f][..],
        ),
        (
            &mut controller.admin,
            &[0x01, 0x02, 0x06, 0x08, 0x0a, 0x18, 0x7f],
        ),
    ];
    for (queue, opcodes) in queues {
        let mut succeeded = 0;
        for _ in 0..200 {
            let command = |_| {
                random_command(&mut rng, opcodes)
                    .flags(0x40 | [rng.u8(..4), 0, 0, 0][rng.usize(..4)])
            };
            let replies = queue.together((0..16).map(command));
            succeeded += replies
                .iter()
                .filter(|reply| status_of(reply) == SUCCESS)
                .count();
        }
        assert!(succeeded > 100, "only {succeeded} got past the checks");
    }
    drop(controller);
    lab.assert_returns_to(before);
}

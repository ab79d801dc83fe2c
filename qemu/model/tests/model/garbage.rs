//! No driver, however broken, may crash the model or harm another connection.

use erdma::abi::command::{CommonOpcode, Module, RdmaOpcode, Reflush};
use erdma::abi::completion::Syndrome;
use erdma::abi::doorbell;
use erdma::abi::work::{Opcode, Rights, Sge};
use fastrand::Rng;
use zerocopy::IntoBytes;

use crate::rig::*;

const SEEDS: u64 = 1500;

/// Spoils a few bits or words of something valid, so that most of it passes the first checks.
fn spoil(rng: &mut Rng, bytes: &mut [u8]) {
    for _ in 0..rng.usize(0..4) {
        let at = rng.usize(..bytes.len());
        match rng.u8(..4) {
            0 => bytes[at & !3..]
                .iter_mut()
                .take(8)
                .for_each(|byte| *byte = 0xff),
            1 => bytes[at] = rng.u8(..),
            _ => bytes[at] ^= 1 << rng.u8(..8),
        }
    }
}

fn spoiled_command(rng: &mut Rng, a: &mut Node, b: &Node) {
    let rdma = |opcode: RdmaOpcode, body: &[u8]| (Module::Rdma, opcode as u8, body.to_vec());
    let mut mr = a.mr_command(&a.rq.page.clone(), Rights::all());
    mr.identity.set_version(rng.u8(..2));
    mr.mtt.set_level(rng.u8(..4));
    let commands = [
        rdma(RdmaOpcode::CreateCq, a.cq_command(2).as_bytes()),
        rdma(RdmaOpcode::CreateQp, a.qp_command(2).as_bytes()),
        rdma(RdmaOpcode::ModifyQp, a.connection(b).as_bytes()),
        rdma(RdmaOpcode::RegisterMr, mr.as_bytes()),
        rdma(
            RdmaOpcode::Reflush,
            Reflush {
                qpn: QPN,
                ..Default::default()
            }
            .as_bytes(),
        ),
        (
            Module::Common,
            CommonOpcode::CreateEq as u8,
            a.eq_command(2).as_bytes().to_vec(),
        ),
        (
            *rng.choice(&[Module::Rdma, Module::Common]).unwrap(),
            rng.u8(..14),
            vec![1, 0, 0, 0],
        ),
    ];
    let (module, opcode, mut body) = rng.choice(commands).unwrap();
    spoil(rng, &mut body);
    a.submit(module, opcode, &body);
}

#[test]
fn spoiled_commands_wqes_and_doorbells_harm_nobody_else() {
    for seed in 0..SEEDS {
        println!("seed {seed}");
        let rng = &mut Rng::with_seed(seed);
        let (fabric, mut a, mut b) = pair();
        let (mut c, mut d) = (Node::new(&fabric, 3), Node::new(&fabric, 4));
        connect(&mut c, &mut d);
        let (local, remote) = (a.region(Rights::all()).1, b.region(Rights::all()).1);
        let fast = a.fast_mr().1;
        let wqes = [
            wqe::send(&[local]),
            wqe::send_inline(&[1; 96]),
            wqe::variant(
                wqe::send(&[]),
                Opcode::SendWithInvalidate,
                remote.stag.to_le_bytes(),
            ),
            wqe::write(&[part(local, 0, 9); 6], remote),
            wqe::read(local, remote),
            wqe::atomic(local, remote, 1, None),
            wqe::register(fast, 9, 1, &[a.rq.page.bus()]),
            wqe::write(
                &[Sge {
                    stag: fast,
                    ..part(local, 0, 9)
                }],
                remote,
            ),
            wqe::invalidate(fast),
        ];
        for _ in 0..24 {
            match rng.u8(..8) {
                0 | 1 => spoiled_command(rng, &mut a, &b),
                2 => b.receive(remote),
                3 => {
                    let offsets = [doorbell::SQ, doorbell::RQ, doorbell::CQ, rng.usize(..0x400)];
                    let mut value = a.sq.record.get::<u64>(0);
                    spoil(rng, value.as_mut_bytes());
                    write64(&a.function, rng.choice(offsets).unwrap(), value);
                }
                _ => {
                    let mut wqe = rng.choice(&wqes).unwrap().clone();
                    spoil(rng, &mut wqe);
                    a.post(wqe);
                }
            }
        }
        assert_eq!(c.run(wqe::nothing()), Syndrome::Success);
        a.function.take_violations();
        b.function.take_violations();
    }
}

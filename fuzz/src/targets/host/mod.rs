//! All that an NVMe-oF host sends: private data, SGLs, authentication messages, and Fabrics,
//! admin, reservation and I/O commands, while the catalog changes.
//!
//! A command ends at most once, and returns no more than its SGL describes. Blocks lie within
//! their namespace, a read-only one is never changed, and a subsystem that admits no host is never
//! reached. A host that has not used its key gets nothing, and a reservation's report agrees with
//! what the host may do.

mod blocks;
mod catalog;
mod proof;
mod scene;
mod seeds;

use std::net::Ipv4Addr;
use std::time::Duration;

use nvmf::QueueId;
use nvmf::wire::ConnectData;
use zerocopy::{FromZeros, IntoBytes};

use crate::input::Input;
use scene::Scene;
pub use seeds::seeds;

// The low three bits of a step say what happens, and the next two on which queue.
const ADMIT: u8 = 0;
/// With `ADMIT`: the queue comes over TCP.
const STREAM: u8 = 0x40;
const COMMAND: u8 = 1;
const CONNECT: u8 = 2;
const CLOSE: u8 = 3;
const WAIT: u8 = 4;
const PROVE: u8 = 5;
const CHANGE: u8 = 6;
const WORK: u8 = 7;

pub fn run(bytes: &[u8]) -> bool {
    let (mut scene, mut input, mut now) = (Scene::new(), Input(bytes), Duration::ZERO);
    while let Some(step) = input.step() {
        let id = QueueId((step >> 3 & 3).into());
        match step & 7 {
            ADMIT if !scene.queues.contains_key(&id) => {
                let peer = Ipv4Addr::new(192, 0, 2, 1 + (step >> 7)).into();
                let is_stream = step & STREAM != 0;
                let admitted = match is_stream {
                    true => scene.target.admit_stream(id, peer, 4421, &input.value()),
                    false => scene.target.admit(id, peer, 4420, input.chunk()).ok(),
                };
                if let Some(plan) = admitted {
                    assert!((2..=nvmf::MAX_QUEUE_DEPTH).contains(&plan.depth));
                    let queue = scene.queues.entry(id).or_default();
                    (queue.in_capsule_bytes, queue.is_stream) = (plan.in_capsule_bytes, is_stream);
                }
            }
            COMMAND => scene.command(id, input.value(), input.chunk()),
            // Connect's data without its kilobyte of padding, which would soak up mutations.
            CONNECT => {
                let (command, mut data) = (input.value(), ConnectData::new_zeroed());
                data.host_id[0] = input.byte();
                data.controller_id = input.value();
                for field in [&mut data.subsystem_nqn, &mut data.host_nqn] {
                    *field = Input(input.chunk()).value();
                }
                scene.command(id, command, data.as_bytes());
            }
            CLOSE => scene.target.close_queue(id),
            WAIT => {
                now += Duration::from_secs(input.byte().into());
                scene.target.set_time(now);
                scene.target.expire();
            }
            // The right Reply, with the input's bits flipped.
            PROVE => {
                let (command, flips) = (input.value(), input.chunk());
                if let Some(queue) = scene.queues.get_mut(&id)
                    && let Some(challenge) = &queue.challenge
                {
                    let right = proof::reply(challenge);
                    let mut reply = right.clone();
                    (reply.iter_mut().zip(flips)).for_each(|(byte, flip)| *byte ^= flip);
                    queue.owes_proof &= reply[proof::RESPONSE] != right[proof::RESPONSE];
                    scene.command(id, command, &reply);
                }
            }
            CHANGE => scene.change(input.byte()),
            WORK => {
                scene.is_slow = step >> 7 != 0;
                (0..input.byte() % 32).for_each(|_| _ = scene.target.work());
            }
            _ => {}
        }
        scene.settle();
    }
    scene.is_slow = false;
    scene.target.close_all();
    scene.settle();
    assert!(scene.queues.is_empty() && !scene.target.work());
    scene.accepted
}

//! Which work completes, and by what it is known.

use crate::rig::*;
use erdma::{Payload, QpOptions, Remote, Request, Sge};

#[test]
fn a_qp_that_signals_all_completes_each_request() {
    let fabric = Strict::new();
    let (mut a, mut b) = fabric.pair();
    let write = |token| Request::write(Payload::Gather(&[]), Remote::default()).token(token);
    let options = || QpOptions::new(8, 1);
    for (options, tokens) in [(options().signal_all(), &[0, 1, 2][..]), (options(), &[])] {
        let (mut near, _far) = link_with(&mut a, &mut b, options);
        near.qp.post_batch((0..3).map(write)).unwrap();
        assert_eq!(
            near.statuses(),
            Vec::from_iter(tokens.iter().map(|&it| (it, Ok(()))))
        );
    }
}

fn ids(end: &mut End) -> Vec<u64> {
    let completions = std::iter::from_fn(|| end.cq.poll());
    completions
        .map(|it| end.qp.complete_with_id(&it).unwrap())
        .collect()
}

#[test]
fn ids_of_64_bits_mix_with_tokens_and_unsignalled_work_past_the_wrap_of_the_indexes() {
    let fabric = Strict::new();
    let (mut a, mut b) = fabric.pair();
    let (mut near, mut far) = link(&mut a, &mut b);
    let (_memory, region) = b.buffer(96, ALL);
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..4000 {
        let (mut sent, mut received) = (Vec::new(), Vec::new());
        for left in (0..random.usize(1..=16)).rev() {
            let (is_wide, is_signalled) = (random.bool(), left == 0 || random.bool());
            let id = random.u64(..) >> if is_wide { 0 } else { 32 };
            let send = Request::send(Payload::Inline(&[0; 96][..random.usize(..=96)]));
            let send = if is_signalled { send.signalled() } else { send };
            let buffer: Sge = region.sge(..).unwrap();
            if is_wide {
                near.qp.post_with_id(send, id).unwrap();
                far.qp.post_receive_with_id(buffer, id).unwrap();
            } else {
                near.qp.post(send.token(id as u32)).unwrap();
                far.qp.post_receive(buffer, id as u32).unwrap();
            }
            sent.extend(is_signalled.then_some(id));
            received.push(id);
        }
        far.qp.ring();
        near.qp.ring();
        assert_eq!((ids(&mut near), ids(&mut far)), (sent, received));
    }
}

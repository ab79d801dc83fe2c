//! A deep queue of large writes does not starve another host's small reads.

use crate::harness::*;

const DEPTH: u16 = 128;

/// The most writes of `blocks` blocks that complete while one small read is under way.
fn writes_during_a_read(namespace: Namespace, blocks: u32) -> usize {
    let lab = Setup::standard(1, "").start();
    let mut writer = lab.connect_queues(1, DEPTH);
    let mut options = lab.options();
    options.host = "nqn.2026-12.example.host:reader".into();
    let mut reader = Lab::connect_from(&lab.add_host(2), options);
    let (writer, reader) = (&mut writer.io[0], &mut reader.io[0]);
    let data = namespace.pattern(1, blocks);
    let mut worst = 0;
    for round in 0..20 {
        while writer.room() > 0 {
            writer.submit(namespace.write(64, &data)).unwrap();
        }
        lab.turns(round);
        while writer.poll().unwrap().is_some() {}
        reader.submit(namespace.read(0, 1)).unwrap();
        let mut writes = 0;
        lab.until(|| {
            while let Some(reply) = writer.poll().unwrap() {
                reply.ok().unwrap();
                writes += 1;
                writer.submit(namespace.write(64, &data)).unwrap();
            }
            reader.poll().unwrap().map(|it| it.ok().unwrap()).is_some()
        });
        worst = worst.max(writes);
    }
    worst
}

#[test]
fn a_small_read_never_waits_for_a_whole_queue_of_large_writes() {
    for namespace in [RAM_4K, FULL] {
        let writes = writes_during_a_read(namespace, 32);
        assert!(writes < usize::from(DEPTH) / 2, "{namespace:?}: {writes}");
    }
}

#[test]
fn a_turn_copies_one_large_write_of_a_queue_and_answers_it() {
    let lab = Setup::standard(1, "").start();
    let io = &mut lab.connect().io[0];
    let write = || RAM_4K.write(0, &RAM_4K.pattern(1, 32));
    // The connection gets its keys.
    (0..4).for_each(|_| drop(io.together((0..8).map(|_| write()))));
    (0..8).for_each(|_| _ = io.submit(write()).unwrap());
    let mut replies = Vec::new();
    while replies.iter().sum::<usize>() < 8 {
        while lab.fabric.step() {}
        lab.control().step(lab.fabric.time());
        while lab.fabric.step() {}
        replies.push(std::iter::from_fn(|| io.poll().unwrap()).count());
        assert!(replies.len() < 100);
    }
    assert_eq!(replies.iter().max(), Some(&1), "{replies:?}");
}

//! While hosts compete, large RDMA transfers go out in bursts, and each host has one at a time.

use crate::fairness::tenant;
use crate::harness::*;

const COMMANDS: usize = 24;
/// Half a burst.
const BLOCKS: u32 = 16;

fn write(seed: u64) -> Request {
    RAM_4K.write(0, &RAM_4K.pattern(seed, BLOCKS))
}

fn read() -> Request {
    RAM_4K.read(0, BLOCKS)
}

fn replies(queue: &mut Queue) -> usize {
    std::iter::from_fn(|| queue.poll().unwrap().map(|it| it.ok().unwrap())).count()
}

/// How many commands end if the adapter does all it is given, and the cores then take one turn.
fn burst(lab: &Lab, queues: &mut [Queue]) -> usize {
    lab.fabric.run();
    lab.step_cores();
    queues.iter_mut().map(replies).sum()
}

/// Lets `all` outstanding commands end, and gives the most that do so at once.
fn drain(lab: &Lab, queues: &mut [Queue], all: usize) -> usize {
    let bursts = Vec::from_iter((0..4 * all).map(|_| burst(lab, queues)));
    assert_eq!(bursts.iter().sum::<usize>(), all);
    bursts.into_iter().max().unwrap()
}

fn largest_burst(lab: &Lab, queues: &mut [Queue], request: impl Fn() -> Request) -> usize {
    for queue in &mut *queues {
        (0..COMMANDS).for_each(|_| _ = queue.submit(request()).unwrap());
    }
    drain(lab, queues, COMMANDS * queues.len())
}

/// A greedy host whose one queue has grown its keys, and a modest host.
fn two_hosts(lab: &Lab) -> (Controller, Controller) {
    let (mut greedy, modest) = (tenant(lab, 2, false, 1), tenant(lab, 3, false, 1));
    for _ in 0..4 {
        largest_burst(lab, &mut greedy.io, || write(1));
        lab.pass(seconds(2));
    }
    (greedy, modest)
}

fn contend(lab: &Lab, greedy: &mut Controller, modest: &mut Controller) {
    greedy.io[0].ok(RAM.read(0, 1));
    modest.io[0].ok(RAM.read(0, 1));
    lab.turns(20);
}

#[test]
fn a_host_fills_the_link_when_alone_and_else_gets_128_kib_however_many_queues_it_has() {
    for (cores, queues, other_is_on_tcp) in [(1, 4, false), (3, 1, false), (3, 1, true)] {
        let lab = Setup::standard(cores, BOTH_PORTS).start();
        let mut greedy = tenant(&lab, 2, false, queues);
        let mut modest = tenant(&lab, 3, other_is_on_tcp, 1);
        let bursts = |queues: &mut [Queue]| {
            let writes = largest_burst(&lab, queues, || write(1));
            [writes, largest_burst(&lab, queues, read)]
        };
        // The connections get their keys.
        for _ in 0..4 {
            bursts(&mut greedy.io);
            lab.pass(seconds(2));
        }
        modest.admin.ok(identify_controller());
        let alone = bursts(&mut greedy.io);
        assert!(alone.iter().all(|&burst| burst >= 8), "{alone:?}");
        contend(&lab, &mut greedy, &mut modest);
        assert_eq!(bursts(&mut greedy.io), [2, 2]);
    }
}

#[test]
fn a_backlog_on_a_slow_link_drains_once_a_second_host_comes() {
    let lab = Setup::standard(1, "").start();
    let (mut greedy, mut modest) = two_hosts(&lab);
    let mut outstanding = 0;
    for tick in 0..1000 {
        for _ in outstanding..COMMANDS {
            greedy.io[0].submit(write(1)).unwrap();
        }
        if tick >= 100 && tick % 100 == 0 {
            modest.io[0].submit(RAM.read(0, 1)).unwrap();
        }
        // A write is four work requests, so one takes 2 ms and the backlog far more than 10.
        lab.fabric.step();
        lab.fabric.advance(Duration::from_micros(500));
        lab.step_cores();
        outstanding = COMMANDS - replies(&mut greedy.io[0]);
    }
    // All that the adapter has been given ends now.
    let given: usize = (0..2).map(|_| burst(&lab, &mut greedy.io)).sum();
    assert!(given <= 4, "{given}");
}

#[test]
fn a_read_does_not_wait_for_all_the_writes_of_its_queue() {
    let lab = Setup::standard(1, "").start();
    let (mut greedy, mut modest) = two_hosts(&lab);
    contend(&lab, &mut greedy, &mut modest);
    let queue = &mut greedy.io[0];
    (0..COMMANDS).for_each(|_| _ = queue.submit(write(1)).unwrap());
    queue.submit(RAM_4K.read(BLOCKS.into(), BLOCKS)).unwrap();
    // Replies go in order, so a read that waited would also hold back those of the writes.
    let largest = drain(&lab, &mut greedy.io, COMMANDS + 1);
    assert!(largest <= 3, "{largest}");
}

#[test]
fn a_stalled_connection_loses_its_turn_and_its_held_writes_never_land_on_newer_ones() {
    let lab = Setup::standard(1, "").start();
    let mut modest = tenant(&lab, 3, false, 1);
    let mut greedy = lab.connect_queues(2, 128);
    contend(&lab, &mut greedy, &mut modest);
    let host = lab.host_adapter();
    let stall = |is_stalled| lab.fabric.stall_qp(&host, host.qp_numbers()[1], is_stalled);
    let [stalled, healthy] = &mut greedy.io[..] else {
        unreachable!()
    };
    let old = Vec::from_iter((0..COMMANDS).map(|_| stalled.submit(write(1)).unwrap()));
    stall(true);
    lab.turns(30);
    let start = lab.fabric.time();
    // Only the first waits for the stalled burst, and for at most 10 ms.
    (0..8).for_each(|_| healthy.ok(write(2)));
    let took = lab.fabric.time() - start;
    assert!(took < Duration::from_millis(25), "{took:?}");
    stall(false);
    for id in old {
        stalled.wait(id).unwrap().ok().unwrap();
    }
    assert_same(&healthy.data(read()), &RAM_4K.pattern(2, BLOCKS));
}

#[test]
fn a_host_that_goes_while_it_waits_for_its_turn_leaves_nothing_behind() {
    let lab = Setup::standard(1, "").start();
    let before = lab.holdings();
    let mut modest = tenant(&lab, 3, false, 1);
    for turns in 0..12 {
        let mut greedy = lab.connect_queues(3, 128);
        contend(&lab, &mut greedy, &mut modest);
        greedy.io[0].ok(write(1));
        for queue in &mut greedy.io {
            for _ in 0..COMMANDS {
                queue.submit(write(1)).unwrap();
                queue.submit(read()).unwrap();
            }
        }
        lab.turns(10 * turns);
    }
    drop(modest);
    lab.assert_returns_to(before);
}

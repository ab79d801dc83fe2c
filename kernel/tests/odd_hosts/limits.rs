//! As many connections as are allowed, and one more.

use crate::bystander::Bystander;
use crate::harness::*;
use crate::raw::RawQueue;

const MOST_STRANGERS: usize = 512;
const CONTROLLER_BUSY: u16 = 0x181;
const MOST_IO_QUEUES: u16 = 128;

fn without_in_capsule_data() -> Lab {
    Setup {
        memory: 1 << 30,
        ..Setup::standard(3, "[pool]\nin_capsule = 0")
    }
    .start()
}

/// Opens `count` admin queues, a hundred at a time.
fn open_many(lab: &Lab, host: &Host, count: usize) -> Vec<Queue> {
    let dial = |_| Queue::dial(host, TARGET, &QueueOptions::new(0, 2, 0)).unwrap();
    let mut queues = Vec::new();
    while queues.len() < count {
        let batch = Vec::from_iter((queues.len()..count).take(100).map(dial));
        lab.until(|| batch.iter().all(|it| it.state() != State::Connecting));
        assert!(batch.iter().all(|it| matches!(it.state(), State::Open(_))));
        queues.extend(batch);
    }
    queues
}

fn options_of(lab: &Lab, number: u8) -> ControllerOptions {
    let mut options = lab.options();
    options.host = format!("nqn.2026-12.example.host:{number}");
    options
}

#[test]
fn connections_without_connect_give_way_to_a_host() {
    let lab = without_in_capsule_data();
    let mut bystander = Bystander::new(&lab);
    let before = lab.holdings();
    let mut patient = lab.open(0, 32, 0);
    let mut queues = Vec::new();
    for number in [20, 21] {
        queues.extend(open_many(&lab, &lab.add_host(number), MOST_STRANGERS));
    }
    lab.until(|| lab.adapter.objects().qps == before.0.qps + MOST_STRANGERS);
    // It is the oldest of all, but its address has the fewest.
    patient.ok(lab.options().connect_command(0, 32, 0xffff));
    lab.connect().io[0].ok(RAM.read(0, 1));
    bystander.assert_undisturbed(&lab);
    drop((queues, patient));
    lab.until(|| lab.holdings() == before);
}

#[test]
fn hosts_that_take_all_the_controllers_they_can_leave_room_for_another() {
    let lab = without_in_capsule_data();
    let mut bystander = Bystander::new(&lab);
    let mut queues = Vec::new();
    // Each gets two thirds of what is left of 1,024.
    for (number, count) in [(20, 682), (21, 227)] {
        let (host, options) = (lab.add_host(number), options_of(&lab, number));
        let connect = || options.connect_command(0, 2, 0xffff);
        for first in (0..count).step_by(100) {
            let mut batch = open_many(&lab, &host, (count - first).min(100));
            assert_answered(&lab, &mut batch.iter_mut().collect::<Vec<_>>(), 1, connect);
            queues.extend(batch);
        }
        let status = open_many(&lab, &host, 1)[0].status(connect());
        assert_eq!(status, CONTROLLER_BUSY);
    }
    lab.connect().io[0].ok(RAM.read(0, 1));
    bystander.assert_undisturbed(&lab);
}

/// Sends `count` commands on every queue, all before the appliance's next turn.
fn assert_answered(lab: &Lab, queues: &mut [&mut Queue], count: usize, make: impl Fn() -> Request) {
    for queue in &mut *queues {
        (0..count).for_each(|_| _ = queue.post(make()).unwrap());
        queue.ring();
    }
    let mut unanswered = count * queues.len();
    lab.fabric.run();
    lab.until(|| {
        lab.fabric.run();
        for queue in &mut *queues {
            while let Some(reply) = queue.poll().unwrap() {
                reply.ok().unwrap();
                unanswered -= 1;
            }
        }
        unanswered == 0
    });
}

#[test]
fn hosts_that_take_all_the_connections_they_can_leave_room_for_another() {
    let lab = without_in_capsule_data();
    let mut bystander = Bystander::new(&lab);
    let before = lab.holdings();
    let mut controllers = Vec::new();
    // Each gets two thirds of what is left of 2,048, whatever names it gives itself.
    for (number, count) in [(20, 1363), (21, 455)] {
        let host = lab.add_host(number);
        for first in (0..count).step_by(128) {
            let mut options = options_of(&lab, number);
            options.host += &format!("-{first}");
            (options.io_queues, options.io_entries) = ((count - first).min(128) as u16 - 1, 4);
            controllers.push(Lab::connect_from(&host, options));
        }
        let connect = options_of(&lab, number).connect_command(0, 2, 0xffff);
        assert_eq!(
            open_many(&lab, &host, 1)[0].status(connect),
            CONTROLLER_BUSY
        );
    }
    controllers.push(lab.connect_queues(128, 4));

    // Every completion queue takes all that its connections can send at once.
    let mut queues = Vec::from_iter(controllers.iter_mut().flat_map(|it| &mut it.io));
    let room = queues[0].room();
    assert_answered(&lab, &mut queues, room, || RAM.read(0, 1));
    bystander.assert_undisturbed(&lab);

    drop(controllers);
    lab.until(|| lab.holdings() == before);
}

#[test]
fn a_controller_gets_no_more_queues_than_the_limit() {
    let lab = without_in_capsule_data();
    let mut controller = lab.connect_queues(u16::MAX, 2);
    assert_eq!(controller.io.len(), usize::from(MOST_IO_QUEUES));
    let refusal = controller.connect_io_queue(MOST_IO_QUEUES + 1);
    assert_eq!(refusal, Err(Error::Rejected(vec![0, 0, 3, 0])));
    controller.io.last_mut().unwrap().ok(RAM.read(0, 1));
}

#[test]
fn a_thousand_queues_work_with_memory_in_proportion() {
    const QUEUES_EACH: u16 = 125;
    let lab = without_in_capsule_data();
    let before = lab.holdings();
    let mut options = lab.options();
    options.io_queues = QUEUES_EACH;
    let (mut controllers, mut frames) = (Vec::new(), Vec::new());
    for number in 20..28 {
        controllers.push(Lab::connect_from(&lab.add_host(number), options.clone()));
        frames.push(lab.adapter.frames_in_use() - before.1);
    }
    let mut queues = Vec::from_iter(controllers.iter_mut().flat_map(|it| &mut it.io));
    assert_eq!(lab.control().io_queues().collect::<Vec<_>>(), [500, 500]);
    println!("frames after each {QUEUES_EACH} queues: {frames:?}");
    // Completion queues come in doubling sizes, so the share of each queue wavers.
    for (count, used) in (1..).zip(&frames) {
        let share = used * 8 * 100 / count / frames[7];
        assert!((75..=125).contains(&share), "{frames:?}");
    }
    assert!(frames[7] * 4096 <= 1000 * (40 << 10), "{frames:?}");

    for writes in [true, false] {
        for (block, queue) in (0..).zip(&mut queues) {
            let write = || FULL.write(block, &FULL.pattern(block, 1));
            (queue.submit(if writes { write() } else { FULL.read(block, 1) })).unwrap();
        }
        let mut answered = 0;
        lab.until(|| {
            lab.fabric.run();
            for (block, queue) in (0..).zip(&mut queues) {
                if let Some(reply) = queue.poll().unwrap() {
                    let data = reply.ok().unwrap().data;
                    assert!(writes || data == FULL.pattern(block, 1));
                    answered += 1;
                }
            }
            answered == queues.len()
        });
    }
    drop(controllers);
    lab.assert_returns_to(before);
}

#[test]
fn more_discoveries_than_the_adapter_has_queue_pairs() {
    let lab = Setup::standard(1, "").start();
    let before = lab.holdings();
    // Every adapter of the model is alike.
    let qps = RawQueue::connect(&lab, 20, 0).max_qps();
    for _ in 0..qps + 100 {
        let options = ControllerOptions::new(TARGET, DISCOVERY);
        let mut discovery = Controller::connect(&lab.host(), options).unwrap();
        assert!(
            discovery
                .admin
                .data(Request::log(0x70, 0, 1024))
                .number(8, 8)
                > 0
        );
    }
    lab.assert_returns_to(before);
}

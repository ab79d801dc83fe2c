//! Messages that are no commands, and commands that are too many or come too soon.

use erdma::{Payload, Remote, Request as Work};
use erdma_model::Rule;
use fastrand::Rng;
use nvmf::wire::Command;
use zerocopy::IntoBytes;

use crate::bystander::Bystander;
use crate::harness::*;
use crate::raw::{ENTRIES, RawQueue};

/// Forgives the rules that the odd host has broken, and no other.
#[track_caller]
fn excuse(lab: &Lab, rule: Rule) {
    for violation in lab.fabric.take_violations() {
        assert_eq!(violation.rule, rule, "{violation}");
    }
}

#[test]
fn a_message_that_is_no_capsule_ends_its_connection_alone() {
    let lab = Lab::standard();
    let mut bystander = Bystander::new(&lab);
    let before = lab.holdings();
    for (number, length) in (20..).zip([0, 1, 63, 65, 4160, 8192]) {
        let mut queue = RawQueue::connect(&lab, number, 1);
        let bytes = queue.data_region.sge(..length).unwrap();
        RawQueue::post(&mut queue.qp, Work::send(&bytes));
        assert_eq!(queue.status(), None, "{length} bytes");
        excuse(&lab, Rule::ReceiveTooShort);
        bystander.assert_undisturbed(&lab);
    }
    let mut queue = RawQueue::connect(&lab, 30, 1);
    // It uses a receive up, and leaves in it the command that was there before.
    let nowhere = Remote { address: 0, key: 0 };
    let empty = Work::write_with_immediate(Payload::Inline(&[]), nowhere, 1);
    RawQueue::post(&mut queue.qp, empty);
    assert_eq!(queue.status(), None);
    drop(queue);
    bystander.assert_undisturbed(&lab);
    lab.until(|| lab.holdings() == before);
}

#[test]
fn random_capsules_are_answered_or_end_their_connection() {
    let lab = Lab::standard();
    let mut bystander = Bystander::new(&lab);
    let mut rng = Rng::with_seed(lab.setup.seed);
    let (mut answered, mut ended) = (0, 0);
    for number in 20..60 {
        let mut queue = RawQueue::connect(&lab, number, 40);
        for _ in 0..40 {
            // A good command with a key that the host does not have, and a few bytes changed.
            let mut command = rng
                .choice([BASIC.read(0, 1), RAM.write(0, &[0; 512])])
                .unwrap()
                .command;
            command.sgl.rest = (0x40 << 56 | 0x7777_7700 << 24 | 512).into();
            for _ in 0..rng.usize(4..40) {
                command.as_mut_bytes()[rng.usize(..Command::SIZE)] = rng.u8(..);
            }
            RawQueue::post(
                &mut queue.qp,
                Work::send(Payload::Inline(command.as_bytes())),
            );
            let Some(response) = queue.response() else {
                ended += 1;
                break;
            };
            assert_eq!(response.command_id, command.id);
            answered += 1;
        }
        bystander.assert_undisturbed(&lab);
    }
    assert!(answered > 500 && ended > 0, "{answered} and {ended}");
}

#[test]
fn any_command_id_is_echoed_even_twice_at_once() {
    let lab = Lab::standard();
    let mut queue = RawQueue::connect(&lab, 20, 8);
    let ids = [0, 0, 0x8000, 0xffff, 0xffff, 0xffff];
    for id in ids {
        let mut request = FULL.read(0, 1);
        request.command.id = id.into();
        queue.command(request, 4096);
    }
    let mut echoed = ids.map(|_| {
        let response = queue.response().unwrap();
        assert_eq!(response.status.get() >> 1, SUCCESS);
        response.command_id.get()
    });
    echoed.sort_unstable();
    assert_eq!(echoed, ids);
}

#[test]
fn no_command_but_connect_has_any_effect_before_connect() {
    let lab = Lab::standard();
    let mut bystander = Bystander::new(&lab);
    let mut controller = lab.connect();
    controller.io[0].ok(RAM.write(0, &[1; 512]));
    for (queue_id, controller_id) in [(0, 0), (2, controller.id)] {
        let queue = &mut lab.open(queue_id, 32, controller_id);
        let plain = (0..=0xff)
            .filter(|&opcode| opcode != 0x7f)
            .map(|opcode| Request::new(opcode).namespace(1));
        let fabrics = (0..=0xff).filter(|&kind| kind != 1).map(Request::fabrics);
        for request in plain
            .chain(fabrics)
            .chain([RAM.write(0, &[2; 512]), RAM.read(0, 1)])
        {
            let reply = queue.execute(request.clone()).unwrap();
            let refusals = [INVALID_OPCODE, SEQUENCE_ERROR];
            assert!(
                refusals.contains(&status_of(&reply)),
                "{:?}",
                request.command
            );
            assert!(reply.data.iter().all(|&byte| byte == Reply::UNTOUCHED));
        }
    }
    assert_same(&controller.io[0].data(RAM.read(0, 1)), &[1; 512]);
    bystander.assert_undisturbed(&lab);
}

#[test]
fn commands_past_the_queues_depth_wait_or_end_that_connection() {
    const SENT: usize = 5 * ENTRIES as usize;
    // Adapters differ in what they do with a send that finds no receive.
    for is_fatal in [false, true] {
        let lab = Lab::standard();
        (lab.fabric).configure(|settings| settings.missing_receive_is_fatal = is_fatal);
        let mut bystander = Bystander::new(&lab);
        let mut queue = RawQueue::connect(&lab, 20, SENT);
        lab.full_drive().stall();
        for block in 0..SENT as u64 {
            queue.command(FULL.read(block, 1), 4096);
        }
        lab.turns(200);
        assert!(lab.full_drive().outstanding() <= ENTRIES.into());
        lab.full_drive().resume();
        let answered = (0..SENT).map_while(|_| queue.status());
        assert_eq!(
            answered.collect::<Vec<_>>(),
            vec![SUCCESS; if is_fatal { 0 } else { SENT }]
        );
        excuse(&lab, Rule::NoReceive);
        bystander.assert_undisturbed(&lab);
    }
}

#[test]
fn a_host_that_takes_no_responses_holds_up_only_itself() {
    let lab = Lab::standard();
    let mut bystander = Bystander::new(&lab);
    let before = lab.holdings().0;
    let mut deaf = RawQueue::connect(&lab, 20, 0);
    for _ in 0..60 {
        deaf.command(FULL.read(0, 2), 8192);
    }
    lab.turns(500);
    assert!(lab.adapter.counters().held_sends > 0);
    bystander.assert_undisturbed(&lab);
    drop(deaf);
    lab.until(|| lab.holdings().0 == before);
}

#[test]
fn a_host_that_sits_on_the_pool_is_dropped_once_another_waits_for_it() {
    let lab = Setup::new(&format!(
        "pool = {{ min = '2MiB', max = '2MiB' }}\n{STANDARD}"
    ));
    let lab = Setup { cores: 1, ..lab }.start();
    let mut other = lab.connect();
    let mut deaf = RawQueue::connect(&lab, 20, 0);
    deaf.command(FULL.read(0, 1), 4096);
    lab.turns(100);
    for _ in 0..7 {
        deaf.command(FULL.read(0, 32), 128 << 10);
    }
    lab.pass(seconds(4));
    assert_eq!(lab.control().io_queues().sum::<usize>(), 2);
    other.io[0].ok(FULL.read(0, 256));
    lab.full_drive().stall();
    (0..8).for_each(|_| _ = other.io[0].submit(FULL.read(0, 32)).unwrap());
    lab.until(|| lab.control().io_queues().sum::<usize>() == 1);
}

#[test]
fn other_initiators_are_accepted_and_told_the_right_head() {
    let lab = Lab::standard();
    let mut controller = Controller::connect_admin(&lab.host(), lab.options()).unwrap();
    controller.enable().unwrap();
    // As HRQSIZE, HSQSIZE and CNTLID of the request, and the entries that Connect then names.
    for (receives, sends, named, entries) in [
        (2, 1, controller.id, 2),
        (1, 15, 0, 16),
        (16, 15, 0xffff, 17),
        (0xffff, 127, controller.id, 3),
        (128, 127, 0, 128),
    ] {
        let mut options = QueueOptions::new(1, entries - 1, named);
        options.private_data[4..6].copy_from_slice(&u16::to_le_bytes(receives));
        options.private_data[6..8].copy_from_slice(&u16::to_le_bytes(sends));
        options.private_data[10..].fill(0xff);
        let mut queue = Queue::open(&lab.host(), TARGET, &options).unwrap();
        queue.ok(lab.options().connect_command(1, entries, controller.id));
        let mut sent = 1;
        for _ in 0..4 {
            let read = |n: u16| [RAM_4K, FULL][usize::from(n % 2)].read(0, 1);
            for n in 1..entries {
                queue.submit(read(n)).unwrap();
            }
            // However they overtake each other, a response frees one entry at least.
            let (tail, mut freed) = (sent + entries - 1, sent);
            lab.until(|| {
                while let Some(reply) = queue.poll().unwrap() {
                    let head = reply.ok().unwrap().response.sq_head.get();
                    freed += 1;
                    assert!((freed..=tail).any(|it| it % entries == head), "{entries}");
                }
                freed == tail
            });
            sent = tail;
        }
    }
}

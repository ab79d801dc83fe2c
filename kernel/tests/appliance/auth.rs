//! DH-HMAC-CHAP, against a host that shares no arithmetic and no prime with the appliance.

mod host;

use crate::ana::apply;
use crate::harness::*;
use host::*;

const AUTHENTICATION_REQUIRED: u16 = 0x191 | DO_NOT_RETRY;
const CONNECT_PARAMETER: u16 = 0x182 | DO_NOT_RETRY;
/// Reasons in a Failure1 message.
const FAILED: u8 = 1;
const WRONG_MESSAGE: u8 = 7;

fn start(hosts: &[&Identity]) -> Lab {
    let tables: String = hosts.iter().map(|host| host.table()).collect();
    Setup::standard(3, &tables).start()
}

/// An admin queue that has been told to authenticate, and its controller's id.
fn knock(host: &Host, who: &Identity) -> (Queue, u16) {
    let mut admin = Queue::open(host, TARGET, &QueueOptions::new(0, 32, 0)).unwrap();
    let result = admin.result(who.options().connect_command(0, 32, 0xffff));
    assert_eq!(result >> 16, 0b10);
    (admin, result as u16)
}

/// A running controller whose one I/O queue has yet to authenticate.
fn enter(lab: &Lab, who: &Identity) -> Controller {
    let mut controller = Controller::connect_admin(&lab.host(), who.options()).unwrap();
    assert_eq!(who.authenticate(&mut controller.admin), Ok(()));
    controller.enable().unwrap();
    controller.admin.ok(identify_controller());
    controller.connect_io_queues().unwrap();
    controller
}

fn connect(lab: &Lab, who: &Identity) -> Controller {
    let mut controller = enter(lab, who);
    assert_eq!(who.authenticate(&mut controller.io[0]), Ok(()));
    controller
}

fn is_closed(queue: &Queue) -> bool {
    matches!(queue.state(), State::Closed(_))
}

#[track_caller]
fn assert_serves(controller: &mut Controller, seed: u64) {
    let data = RAM.pattern(seed, 1);
    controller.io[0].ok(RAM.write(0, &data));
    assert_same(&controller.io[0].data(RAM.read(0, 1)), &data);
    controller.admin.ok(keep_alive());
}

#[test]
fn every_hash_works_with_every_group_one_way_and_both_ways() {
    let all: Vec<_> = (1..=3)
        .flat_map(|hash| (0..=5).map(move |group| Identity::new(hash, group)))
        .collect();
    let lab = start(&all.iter().collect::<Vec<_>>());
    for (who, seed) in all.iter().zip(0..) {
        let mut controller = enter(&lab, who);
        assert_eq!(who.one_way().authenticate(&mut controller.io[0]), Ok(()));
        assert_serves(&mut controller, seed);
    }
}

#[test]
fn a_host_can_do_nothing_else_until_the_last_message() {
    let who = Identity::new(1, 1);
    let lab = start(&[&who]);
    let block = FULL.pattern(1, 1);
    let mut controller = enter(&lab, &who);
    let (mut admin, _) = knock(&lab.host(), &who);
    let assert_refuses_all = |queue: &mut Queue| {
        let likely = [
            Request::get_property(CAP),
            Request::set_property(CC, ENABLED),
            identify_controller(),
            Request::log(0x02, 0, 512),
            RAM.read(0, 1),
            FULL.write(0, &block),
        ];
        let opcodes = (0..=u8::MAX).filter(|&opcode| opcode != 0x7f);
        let others = opcodes.map(|opcode| Request::new(opcode).namespace(FULL.id));
        for request in likely.into_iter().chain(others) {
            let reply = queue.execute(request).unwrap();
            assert_eq!(status_of(&reply), AUTHENTICATION_REQUIRED);
            assert!(reply.data.iter().all(|&byte| byte == Reply::UNTOUCHED));
        }
    };
    for queue in [&mut admin, &mut controller.io[0]] {
        assert_refuses_all(queue);
        queue.ok(send(&negotiate()));
        let answer = who.answer(&queue.data(receive()));
        queue.ok(send(&answer.reply));
        assert_eq!(answer.judge(&queue.data(receive())), Ok(()));
        assert_refuses_all(queue);
        queue.ok(send(&message(SUCCESS2, &[0; 10])));
    }
    assert_eq!(lab.full_drive().history(), []);
    admin.ok(Request::get_property(CAP));
    assert_serves(&mut controller, 1);
}

#[test]
fn a_wrong_key_gets_one_try_and_a_line_without_secrets() {
    for group in [0, 1] {
        let who = Identity::new(2, group);
        let lab = start(&[&who]);
        let mut impostor = who.clone();
        impostor.key.secret[5] ^= 1;
        let (mut admin, _) = knock(&lab.host(), &who);
        assert_eq!(impostor.authenticate(&mut admin), Err(FAILED));
        assert_eq!(who.authenticate(&mut admin), Err(FAILED));
        let status = admin.status(Request::get_property(CAP));
        assert_eq!(status, AUTHENTICATION_REQUIRED);
        lab.pass(seconds(6));
        assert!(is_closed(&admin));
        let console = console();
        assert_eq!(console.matches("authentic").count(), 1, "{console}");
        assert!(console.contains("its secret differs") && !console.contains("DHHC"));
        assert_serves(&mut connect(&lab, &who), 1);
    }
}

#[test]
fn proof_in_return_needs_a_controller_key_and_the_hosts_consent() {
    let (who, keyless) = (Identity::new(1, 0), Identity::new(2, 0));
    let lab = start(&[&who, &keyless.one_way()]);
    let (mut admin, _) = knock(&lab.host(), &keyless);
    assert_eq!(keyless.authenticate(&mut admin), Err(FAILED));
    assert!(console().contains("give it a `controller_key`"));

    let mut doubter = who.clone();
    doubter.controller_key.as_mut().unwrap().secret[0] ^= 1;
    let (mut admin, _) = knock(&lab.host(), &who);
    assert_eq!(doubter.authenticate(&mut admin), Err(REFUSED_BY_HOST));
    admin.ok(send(&message(SUCCESS2, &[0; 10])));
    let status = admin.status(Request::get_property(CAP));
    assert_eq!(status, AUTHENTICATION_REQUIRED);
    assert!(console().contains("check its `controller_key`"));
}

#[test]
fn neither_a_recorded_reply_nor_a_skipped_one_passes() {
    let who = Identity::new(1, 0).one_way();
    let lab = start(&[&who]);
    let challenged = || {
        let (mut admin, _) = knock(&lab.host(), &who);
        admin.ok(send(&negotiate()));
        let answer = who.answer(&admin.data(receive()));
        (admin, answer)
    };
    let (mut first, recorded) = challenged();
    let skipping = message(SUCCESS2, &[0; 10]);
    for (sent, reason) in [(&recorded.reply, FAILED), (&skipping, WRONG_MESSAGE)] {
        let (mut admin, _) = challenged();
        admin.ok(send(sent));
        assert_eq!(recorded.judge(&admin.data(receive())), Err(reason));
        let status = admin.status(Request::get_property(CAP));
        assert_eq!(status, AUTHENTICATION_REQUIRED);
    }
    first.ok(send(&recorded.reply));
    assert_eq!(recorded.judge(&first.data(receive())), Ok(()));
}

#[test]
fn a_message_is_padded_with_zeroes_and_never_cut() {
    let who = Identity::new(1, 0);
    let lab = start(&[&who]);
    let mut controller = connect(&lab, &who);
    let queue = &mut controller.io[0];
    // The pool's pages now hold a host's bytes.
    queue.ok(FULL.write(0, &FULL.pattern(1, 256)));
    queue.ok(send(&negotiate()));
    assert_eq!(queue.status(receive_into(47)), INVALID_FIELD);
    let challenge = queue.data(receive_into(1 << 20));
    assert_eq!(challenge[..2], CHALLENGE);
    assert!(challenge[48..].is_zero());
}

#[test]
fn a_host_authenticates_again_while_its_commands_go_on() {
    let who = Identity::new(3, 1);
    let lab = start(&[&who]);
    let mut controller = connect(&lab, &who);
    for seed in 0..2 {
        assert_eq!(who.authenticate(&mut controller.admin), Ok(()));
        controller.io[0].ok(send(&negotiate()));
        assert_serves(&mut controller, seed);
        assert_eq!(who.finish(&mut controller.io[0]), Ok(()));
        lab.pass(seconds(6));
    }
    assert_serves(&mut controller, 2);

    let mut forgetful = who.clone();
    forgetful.key.secret[0] ^= 1;
    assert_eq!(forgetful.authenticate(&mut controller.admin), Err(FAILED));
    lab.pass(seconds(6));
    assert!(is_closed(&controller.admin) && is_closed(&controller.io[0]));
}

#[test]
fn a_host_that_does_not_authenticate_is_named_and_keeps_nothing() {
    let who = Identity::new(1, 5);
    let lab = start(&[&who]);
    drop(lab.connect());
    lab.pass(seconds(30));
    let before = lab.holdings();
    drop(knock(&lab.host(), &who));
    lab.pass(seconds(1));
    assert!(console().contains("did not authenticate; give it its key"));

    let (mut busy, _) = knock(&lab.host(), &who);
    busy.submit(send(&negotiate())).unwrap();
    lab.turns(50);
    assert_eq!(busy.status(receive()), SEQUENCE_ERROR);
    drop(busy);

    let (mut idle, _) = knock(&lab.host(), &who);
    lab.pass(seconds(55));
    // Starting over buys no time.
    idle.ok(send(&negotiate()));
    lab.pass(seconds(6));
    assert!(is_closed(&idle));
    drop(idle);
    lab.assert_returns_to(before);
}

#[test]
fn a_stranger_cannot_take_a_queue_of_an_authenticated_controller() {
    let who = Identity::new(1, 0);
    let lab = start(&[&who]);
    let mut controller = Controller::connect_admin(&lab.host(), who.options()).unwrap();
    assert_eq!(who.authenticate(&mut controller.admin), Ok(()));
    controller.enable().unwrap();

    let options = QueueOptions::new(1, 32, controller.id);
    let mut squatter = Queue::open(&lab.add_host(2), TARGET, &options).unwrap();
    let status = squatter.status(who.options().connect_command(1, 32, controller.id));
    assert_eq!(status, CONNECT_PARAMETER);
    controller.connect_io_queues().unwrap();
    assert_eq!(who.authenticate(&mut controller.io[0]), Ok(()));
    assert_serves(&mut controller, 1);
}

#[test]
fn only_hosts_with_a_key_are_asked_and_never_by_discovery() {
    let who = Identity::new(1, 0);
    let lab = start(&[&who]);
    let mut other = lab.connect();
    assert_serves(&mut other, 1);
    assert_eq!(other.admin.status(send(&negotiate())), INVALID_OPCODE);
    let mut options = ControllerOptions::new(TARGET, DISCOVERY);
    options.host = who.nqn.clone();
    let mut discovery = lab.connect_with(options);
    discovery.admin.ok(Request::log(0x70, 0, 1024));
}

#[test]
fn a_new_key_disconnects_its_host_and_no_other() {
    let (old, other) = (Identity::new(1, 0), Identity::new(2, 0));
    let lab = start(&[&old, &other]);
    let (first, mut second) = (connect(&lab, &old), connect(&lab, &other));
    let mut new = old.clone();
    new.key.secret[0] ^= 1;
    // A controller key and the algorithms only matter to the next exchange.
    let mut stronger = other.clone();
    (stronger.hash, stronger.group) = (3, 1);
    apply(
        &lab,
        &format!("{STANDARD}{}{}", new.table(), stronger.table()),
    );
    lab.until(|| is_closed(&first.admin) && is_closed(&first.io[0]));
    assert_serves(&mut second, 1);
    assert_eq!(stronger.authenticate(&mut second.admin), Ok(()));
    let (mut admin, _) = knock(&lab.host(), &old);
    assert_eq!(old.authenticate(&mut admin), Err(FAILED));
    assert_serves(&mut connect(&lab, &new), 2);
}

#[test]
fn removing_one_of_two_keys_ends_only_the_connections_that_it_opened() {
    let old = Identity::new(1, 0);
    let mut new = old.clone();
    new.key.secret[0] ^= 1;
    let lab = start(&[&old]);
    let [stale, mut moved, mut half] = [(); 3].map(|()| connect(&lab, &old));
    let [first, second] = [&old, &new].map(|it| format!("'{}'", it.key.text()));
    let both = old.table().replace(&first, &format!("[{first}, {second}]"));
    apply(&lab, &format!("{STANDARD}{both}"));
    let (late, mut fresh) = (connect(&lab, &old), connect(&lab, &new));
    for queue in [&mut moved.admin, &mut moved.io[0], &mut half.admin] {
        assert_eq!(new.authenticate(queue), Ok(()));
    }
    assert!(!is_closed(&stale.admin));

    apply(&lab, &format!("{STANDARD}{}", new.table()));
    let ended = [&stale.admin, &stale.io[0], &late.admin, &half.io[0]];
    lab.until(|| ended.into_iter().all(is_closed));
    half.admin.ok(keep_alive());
    assert_serves(&mut moved, 1);
    assert_serves(&mut fresh, 2);
}

/// How many turns pass until `request` has succeeded.
fn turns_for(lab: &Lab, queue: &mut Queue, request: Request) -> usize {
    queue.submit(request).unwrap();
    let has_ended = |_: &usize| {
        lab.turns(1);
        queue.poll().unwrap().map(|it| it.ok().unwrap()).is_some()
    };
    (1..100_000).find(has_ended).unwrap()
}

#[test]
fn the_arithmetic_holds_up_no_other_hosts_commands() {
    const ROUNDS: usize = 20;
    for cores in [1, 3] {
        let (slow, quick) = (Identity::new(3, 5), Identity::new(1, 1));
        let lab = Setup::standard(cores, &(slow.table() + &quick.table())).start();
        let mut bystander = lab.connect();
        let mut measure = || {
            let round = |_| {
                turns_for(&lab, &mut bystander.admin, keep_alive())
                    + turns_for(&lab, &mut bystander.io[0], FULL.read(0, 1))
            };
            (0..ROUNDS).map(round).sum::<usize>()
        };
        let undisturbed = measure();
        let (mut newcomer, _) = knock(&lab.add_host(3), &quick);
        let crowd = lab.add_host(2);
        let mut crowd: Vec<_> = (0..8).map(|_| knock(&crowd, &slow).0).collect();
        for queue in &mut crowd {
            queue.submit(send(&negotiate())).unwrap();
        }
        let disturbed = measure();
        assert!(
            disturbed <= undisturbed * 3 / 2,
            "{disturbed} turns against {undisturbed}"
        );
        // Nor does another address wait for the crowd's turn to end.
        assert_eq!(quick.authenticate(&mut newcomer), Ok(()));
        for queue in &mut crowd {
            assert!(queue.poll().unwrap().is_none(), "it took too few slices");
        }
        lab.until(|| crowd[0].poll().unwrap().is_some());
        assert_eq!(crowd[0].data(receive())[..2], CHALLENGE);
    }
}

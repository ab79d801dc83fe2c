//! Reservations: their commands, their notices, and what they keep out on every core.

mod lasting;

use crate::ana::apply;
use crate::harness::*;

const CONFLICT: u16 = 0x083 | DO_NOT_RETRY;
const FAILED_FUSED: u16 = 0x009 | DO_NOT_RETRY;

/// Types.
const WRITE_EXCLUSIVE: u32 = 1;
const EXCLUSIVE: u32 = 2;
const WRITE_EXCLUSIVE_REGISTRANTS: u32 = 3;
const EXCLUSIVE_REGISTRANTS: u32 = 4;
const EXCLUSIVE_ALL: u32 = 6;

/// Notifications.
const REGISTRATION_PREEMPTED: u8 = 1;
const RELEASED: u8 = 2;
const RESERVATION_PREEMPTED: u8 = 3;

const IGNORE_KEY: u32 = 1 << 3;
/// Turns Preempt into Preempt and Abort.
const AND_ABORT: u32 = 2;

/// The reservation commands of one namespace.
#[derive(Clone, Copy)]
pub struct On(pub Namespace);

const IT: On = On(RAM);

impl On {
    fn command(self, opcode: u8, control: u32, keys: &[u64]) -> Request {
        let keys: Vec<_> = keys.iter().flat_map(|key| key.to_le_bytes()).collect();
        let request = Request::new(opcode).namespace(self.0.id);
        request.dword::<10>(control).send(keys)
    }

    pub fn register(self, key: u64) -> Request {
        self.command(0x0d, 0, &[0, key])
    }

    fn unregister(self, key: u64) -> Request {
        self.command(0x0d, 1, &[key, 0])
    }

    pub fn replace(self, key: u64, new: u64) -> Request {
        self.command(0x0d, 2, &[key, new])
    }

    pub fn acquire(self, key: u64, kind: u32) -> Request {
        self.command(0x11, kind << 8, &[key, 0])
    }

    fn preempt(self, key: u64, kind: u32, victim: u64) -> Request {
        self.command(0x11, kind << 8 | 1, &[key, victim])
    }

    fn release(self, key: u64, kind: u32) -> Request {
        self.command(0x15, kind << 8, &[key])
    }

    fn clear(self, key: u64) -> Request {
        self.command(0x15, 1, &[key])
    }

    fn report(self, length: usize) -> Request {
        let request = Request::new(0x0e).namespace(self.0.id).receive(length);
        request.dword::<10>(length as u32 / 4 - 1).dword::<11>(1)
    }

    /// The type, and each registrant's key with whether it holds the reservation.
    fn state(self, asker: &mut Controller) -> (u32, Vec<(u64, bool)>) {
        let report = asker.io[0].data(self.report(4096));
        let entries = report.chunks(64).skip(1).take(report.number(5, 2) as usize);
        let registrants = entries.map(|entry| (entry.number(8, 8), entry[2] == 1));
        (report[4].into(), registrants.collect())
    }

    fn generation(self, asker: &mut Controller) -> u64 {
        asker.io[0].data(self.report(4)).number(0, 4)
    }
}

/// Every command that only reads. They succeed on blocks that hold zeroes.
pub fn reading(it: Namespace) -> [Request; 4] {
    let compare = it.compare(100, &vec![0; it.block]);
    [it.read(0, 1), it.read(0, 20), compare, it.verify(0, 1)]
}

/// Every command that a Write Exclusive reservation keeps out.
pub fn writing(it: Namespace) -> [Request; 7] {
    [
        it.write(0, &it.pattern(8, 1)).carried(Carriage::InCapsule),
        it.write(0, &it.pattern(9, 20)),
        it.write_zeroes(0, 1),
        it.deallocate(&[(0, 1)]),
        it.dataset(&[(0, 1)]),
        it.copy(&[(100, 1)], 0),
        it.flush(),
    ]
}

fn options(lab: &Lab, number: u8) -> ControllerOptions {
    let mut options = lab.options();
    options.host = format!("nqn.2026-12.example.host:{number}");
    (options.host_id, options.io_queues) = ([number; 16], 2);
    options
}

/// Hosts 1 to `N`, each with a queue on both polling cores.
fn hosts<const N: usize>(lab: &Lab) -> [Controller; N] {
    std::array::from_fn(|index| lab.connect_with(options(lab, index as u8 + 1)))
}

/// The same, each registered with its number as its key.
fn registrants<const N: usize>(lab: &Lab) -> [Controller; N] {
    let mut hosts = hosts(lab);
    for (host, key) in hosts.iter_mut().zip(1..) {
        host.io[0].ok(IT.register(key));
    }
    hosts
}

/// Empties the notification log.
fn told(host: &mut Controller) -> Vec<u8> {
    let pages = std::iter::repeat_with(|| host.admin.data(Request::log(0x80, 0, 64))[8]);
    pages.take_while(|&kind| kind != 0).collect()
}

#[track_caller]
fn assert_access(host: &mut Controller, it: Namespace, may_read: bool, may_write: bool) {
    let status = |may| if may { SUCCESS } else { CONFLICT };
    let statuses = |replies: Vec<Reply>| replies.iter().map(status_of).collect::<Vec<_>>();
    let zeroes = vec![0; it.block];
    for queue in &mut host.io {
        assert_eq!(statuses(queue.together(reading(it))), [status(may_read); 4]);
        assert_eq!(
            statuses(queue.together(writing(it))),
            [status(may_write); 7]
        );
        let first = match may_read && !may_write {
            true => FAILED_FUSED,
            false => status(may_read),
        };
        let pair = queue.together(it.swap(100, &zeroes, &zeroes));
        assert_eq!(statuses(pair), [first, status(may_write)]);
    }
}

#[test]
fn every_type_is_enforced_on_every_command_and_core() {
    // By type: whether a registrant may read and write, and whether a stranger may read.
    const ALLOWED: [[bool; 3]; 6] = [
        [true, false, true],
        [false, false, false],
        [true, true, true],
        [true, true, false],
        [true, true, true],
        [true, true, false],
    ];
    let lab = Lab::standard();
    let [mut holder, mut registrant, mut stranger] = hosts(&lab);
    assert_eq!(lab.control().io_queues().collect::<Vec<_>>(), [3, 3]);
    for it in [RAM, FULL, BASIC_CACHED] {
        holder.io[0].ok(On(it).register(1));
        registrant.io[1].ok(On(it).register(2));
        for (kind, [reads, writes, stranger_reads]) in (1..).zip(ALLOWED) {
            holder.io[1].ok(On(it).acquire(1, kind));
            let marker = it.pattern(kind.into(), 1);
            holder.io[0].ok(it.write(0, &marker));
            assert_access(&mut stranger, it, stranger_reads, false);
            assert_same(&holder.io[0].data(it.read(0, 1)), &marker);
            assert_access(&mut registrant, it, reads, writes);
            assert_access(&mut holder, it, true, true);
            stranger.io[0].ok(RAM_4K.write_zeroes(0, 1));
            let state = (kind, vec![(1, true), (2, kind >= 5)]);
            assert_eq!(On(it).state(&mut stranger), state);

            holder.io[0].ok(On(it).release(1, kind));
            assert_access(&mut stranger, it, true, true);
            // Only those whom the reservation let in hear of its end.
            assert_eq!(told(&mut registrant), [RELEASED][..writes.into()]);
        }
    }
    assert_eq!((told(&mut holder), told(&mut stranger)), (vec![], vec![]));
}

#[test]
fn a_command_needs_its_hosts_key_and_a_refused_one_changes_nothing() {
    let lab = Lab::standard();
    let [mut holder, mut other, mut stranger] = hosts(&lab);
    holder.io[0].ok(IT.register(1));
    other.io[0].ok(IT.register(2));
    holder.io[0].ok(IT.acquire(1, EXCLUSIVE));
    let before = holder.io[0].data(IT.report(4096));
    for (host, key) in [(&mut holder, 2), (&mut other, 1), (&mut stranger, 1)] {
        for request in [
            IT.unregister(key),
            IT.replace(key, 9),
            IT.acquire(key, EXCLUSIVE),
            IT.preempt(key, EXCLUSIVE, 1),
            IT.release(key, EXCLUSIVE),
            IT.clear(key),
        ] {
            assert_eq!(host.io[0].status(request), CONFLICT);
        }
    }
    for (request, status) in [
        (IT.register(9), CONFLICT),
        (IT.acquire(1, WRITE_EXCLUSIVE), CONFLICT),
        (IT.acquire(1, EXCLUSIVE), SUCCESS),
        (IT.acquire(1, 0), INVALID_FIELD),
        (IT.acquire(1, 7), INVALID_FIELD),
        (IT.release(1, WRITE_EXCLUSIVE), INVALID_FIELD),
        (IT.preempt(1, EXCLUSIVE, 0), INVALID_FIELD),
        (IT.preempt(1, EXCLUSIVE, 9), CONFLICT),
        (IT.clear(1).dword::<10>(IGNORE_KEY), INVALID_FIELD),
        (IT.command(0x0d, 3, &[1, 1]), INVALID_FIELD),
        (IT.command(0x11, 0x203, &[1, 1]), INVALID_FIELD),
        (IT.command(0x15, 0x202, &[1]), INVALID_FIELD),
        (IT.command(0x0d, 0, &[1]), SGL_LENGTH),
        (IT.report(64).claim(60), SGL_LENGTH),
        (IT.clear(1).namespace(7), INVALID_NAMESPACE),
        (IT.clear(1).namespace(u32::MAX), INVALID_NAMESPACE),
    ] {
        assert_eq!(holder.io[0].status(request), status);
    }
    assert_eq!(other.io[0].status(IT.acquire(2, EXCLUSIVE)), CONFLICT);
    other.io[0].ok(IT.release(2, EXCLUSIVE));
    assert_same(&holder.io[0].data(IT.report(4096)), &before);
}

#[test]
fn keys_are_replaced_and_a_reservation_ends_with_its_last_holder() {
    let lab = Lab::standard();
    let [mut first, mut second] = registrants(&lab);
    first.io[0].ok(IT.acquire(1, EXCLUSIVE_REGISTRANTS));
    first.io[0].ok(IT.replace(1, 5));
    second.io[0].ok(IT.replace(9, 6).dword::<10>(IGNORE_KEY));
    assert_eq!(IT.state(&mut first), (4, vec![(5, true), (6, false)]));
    first.io[0].ok(IT.unregister(5));
    assert_eq!(IT.state(&mut first), (0, vec![(6, false)]));
    assert_eq!(told(&mut second), [RELEASED]);

    first.io[0].ok(IT.register(1));
    first.io[0].ok(IT.acquire(1, EXCLUSIVE_ALL));
    first.io[0].ok(IT.unregister(9).dword::<10>(IGNORE_KEY));
    assert_eq!(IT.state(&mut first), (6, vec![(6, true)]));
    assert_access(&mut first, RAM, false, false);
    second.io[0].ok(IT.unregister(6));
    assert_access(&mut first, RAM, true, true);
    assert_eq!(IT.generation(&mut first), 8);
}

#[test]
fn preempting_takes_a_registration_or_the_reservation_and_clearing_takes_all() {
    let lab = Lab::standard();
    let [mut a, mut b, mut c, mut d] = registrants(&lab);
    a.io[0].ok(IT.acquire(1, WRITE_EXCLUSIVE_REGISTRANTS));
    b.io[0].ok(IT.preempt(2, EXCLUSIVE, 4));
    let state = (3, vec![(1, true), (2, false), (3, false)]);
    assert_eq!(IT.state(&mut a), state);
    assert_access(&mut d, RAM, true, false);

    b.io[0].ok(IT.preempt(2, EXCLUSIVE, 1));
    assert_eq!(IT.state(&mut a), (2, vec![(2, true), (3, false)]));
    assert_access(&mut a, RAM, false, false);
    let heard = [&mut a, &mut b, &mut c, &mut d].map(told);
    let preempted: &[u8] = &[REGISTRATION_PREEMPTED];
    assert_eq!(heard, [preempted, &[], &[RELEASED], preempted]);

    // A holder changes its type by preempting itself, and a key of zero preempts all holders.
    b.io[0].ok(IT.preempt(2, EXCLUSIVE_ALL, 2));
    assert_eq!(IT.state(&mut a), (6, vec![(2, true), (3, true)]));
    c.io[0].ok(IT.preempt(3, WRITE_EXCLUSIVE, 0));
    assert_eq!(IT.state(&mut a), (1, vec![(3, true)]));
    assert_eq!(told(&mut b), preempted);

    a.io[0].ok(IT.register(1));
    told(&mut c);
    a.io[0].ok(IT.clear(1));
    assert_eq!(IT.state(&mut a), (0, vec![]));
    assert_eq!(told(&mut c), [RESERVATION_PREEMPTED]);
    assert_access(&mut d, RAM, true, true);
    assert_eq!(IT.generation(&mut a), 10);
}

#[test]
fn a_preemption_ends_only_when_the_victims_writes_have() {
    for action in [1, AND_ABORT] {
        let lab = Lab::standard();
        let ([mut victim, mut heir], it, drive) = (hosts(&lab), On(FULL), lab.full_drive());
        victim.io[0].ok(it.register(1));
        heir.io[0].ok(it.register(2));
        victim.io[0].ok(it.acquire(1, EXCLUSIVE));
        drive.stall();
        for (block, queue) in (0..).zip(&mut victim.io) {
            queue
                .submit(FULL.write(block, &FULL.pattern(1, 1)))
                .unwrap();
        }
        lab.until(|| drive.outstanding() == 2);
        drive.let_new_requests_pass();
        let preempt = it.command(0x11, EXCLUSIVE << 8 | action, &[2, 1]);
        let preempt = heir.io[0].submit(preempt).unwrap();
        lab.turns(1000);
        assert!(heir.io[0].poll().unwrap().is_none());
        heir.io[1].ok(RAM.read(0, 1));
        heir.admin.ok(keep_alive());
        drive.resume();
        heir.io[0].wait(preempt).unwrap().ok().unwrap();
        assert_eq!(drive.outstanding(), 0);
        assert_access(&mut victim, FULL, false, false);
    }
}

#[test]
fn no_write_of_a_busy_host_lands_after_it_has_been_shut_out() {
    let lab = Lab::standard();
    let [mut fencer, mut writer] = hosts(&lab);
    for it in [RAM, FULL, BASIC] {
        fencer.io[0].ok(On(it).register(1));
        let (mut landed, mut refused) = (0, 0);
        // The writes come before the Acquire, and then ever later, since a drive's is saved first.
        for delay in 0..48 {
            let write = it.write(0, &it.pattern(delay, 32));
            let burst = |queue: &mut Queue| [(); 8].map(|()| queue.submit(write.clone()).unwrap());
            let mut acquire = || {
                fencer.io[0]
                    .submit(On(it).acquire(1, WRITE_EXCLUSIVE))
                    .unwrap()
            };
            let early = (delay >= 12).then(&mut acquire);
            lab.turns(delay.saturating_sub(12) as usize);
            let posted: Vec<_> = writer.io.iter_mut().map(burst).collect();
            let acquire = early.unwrap_or_else(|| {
                lab.turns(delay as usize);
                acquire()
            });
            fencer.io[0].wait(acquire).unwrap().ok().unwrap();
            fencer.io[1].ok(it.write_zeroes(0, 32));
            for (queue, ids) in writer.io.iter_mut().zip(posted) {
                for id in ids {
                    match status_of(&queue.wait(id).unwrap()) {
                        SUCCESS => landed += 1,
                        CONFLICT => refused += 1,
                        status => panic!("{status:#x}"),
                    }
                }
            }
            assert!(fencer.io[0].data(it.read(0, 32)).is_zero());
            fencer.io[0].ok(On(it).release(1, WRITE_EXCLUSIVE));
        }
        assert!(landed > 0 && refused > 0, "{landed} and {refused}");
    }
}

#[test]
fn a_registration_belongs_to_a_hosts_name_and_identifier_together() {
    let lab = Lab::standard();
    let [mut first] = registrants(&lab);
    first.io[0].ok(IT.acquire(1, EXCLUSIVE));
    let mut second = lab.connect_with(options(&lab, 1));
    assert_access(&mut second, RAM, true, true);
    let [mut same_name, mut same_id, mut nameless] = [1, 2, 3].map(|it| options(&lab, it));
    (same_name.host_id, same_id.host_id, nameless.host_id) = ([2; 16], [1; 16], [0; 16]);
    for options in [same_name, same_id] {
        assert_access(&mut lab.connect_with(options), RAM, false, false);
    }
    let mut other = lab.connect_with(nameless);
    assert_eq!(other.io[0].status(IT.register(3)), 0x027 | DO_NOT_RETRY);

    // The pool's pages now hold a host's bytes.
    other.io[0].ok(FULL.write(0, &FULL.pattern(1, 256)));
    let report = other.io[0].data(IT.report(1 << 20));
    assert_eq!(report.number(64, 2), u64::from(first.id));
    assert_eq!(report[80..96], [1; 16]);
    assert!(report[96..].is_zero());
    let short_ids = IT.command(0x0e, 15, &[]).receive(64);
    assert_eq!(other.io[0].status(short_ids), 0x018 | DO_NOT_RETRY);
    drop((first, second));
    lab.pass(seconds(1));
    assert_eq!(other.io[0].data(IT.report(128)).number(64, 2), 0xffff);
}

#[test]
fn reservations_outlast_connections_and_changes() {
    const PERSIST: u32 = 3 << 30;
    let (lab, it) = (Lab::standard(), On(FULL));
    let [mut holder, mut other] = hosts(&lab);
    // Linux asks for persistence with every Register.
    holder.io[0].ok(it.register(1).dword::<10>(PERSIST));
    holder.io[0].ok(it.acquire(1, EXCLUSIVE));

    holder.reset().unwrap();
    drop(holder);
    apply(&lab, &STANDARD.replace("4MiB", "8MiB"));
    assert_access(&mut other, FULL, false, false);
    let [mut holder] = hosts(&lab);
    assert_access(&mut holder, FULL, true, true);
}

#[test]
fn a_ram_namespace_takes_its_reservation_with_it() {
    let lab = Lab::standard();
    let [mut holder, mut other] = registrants(&lab);
    holder.io[0].ok(IT.acquire(1, EXCLUSIVE));
    apply(&lab, &STANDARD.replace(r#"{ id = 1, ram = "4MiB" },"#, ""));
    apply(&lab, STANDARD);
    assert_eq!(IT.state(&mut other), (0, vec![]));
    assert_access(&mut other, RAM, true, true);
}

#[test]
fn notifications_raise_an_event_keep_their_order_and_can_be_masked() {
    let lab = Lab::standard();
    let [mut actor, mut listener] = registrants(&lab);
    let mut release = |times| {
        for _ in 0..times {
            actor.io[0].ok(IT.acquire(1, EXCLUSIVE_ALL));
            actor.io[0].ok(IT.release(1, EXCLUSIVE_ALL));
        }
    };
    let event = listener.admin.submit(event_request()).unwrap();
    release(2);
    assert_eq!(listener.admin.wait(event).unwrap().result(), 0x0080_0006);
    // The count, the type, how many more there are, and the namespace.
    let mut next = || {
        let page = listener.admin.data(Request::log(0x80, 0, 64));
        (page.number(0, 8), page[8], page[9], page.number(12, 4))
    };
    let expected = [(1, RELEASED, 1, 1), (2, RELEASED, 0, 1), (0, 0, 0, 0)];
    assert_eq!([next(), next(), next()], expected);
    release(70);
    let counts: Vec<_> = (0..65).map(|_| next().0).collect();
    assert_eq!(counts[62..], [65, 72, 0]);

    let mask = |mask| Request::set_feature(0x82, mask).namespace(u32::MAX);
    assert_eq!(listener.admin.status(mask(1)), INVALID_FIELD);
    listener.admin.ok(mask(1 << RELEASED));
    let masked = Request::get_feature(0x82).namespace(RAM.id);
    assert_eq!(listener.admin.result(masked), 1 << RELEASED);
    release(1);
    actor.io[0].ok(IT.clear(1));
    assert_eq!(told(&mut listener), [RESERVATION_PREEMPTED]);
}

#[test]
fn a_namespace_has_room_for_128_registrants() {
    let lab = Lab::standard();
    let register = |number| {
        let mut options = options(&lab, number);
        (options.io_queues, options.io_entries) = (1, 2);
        lab.connect_with(options).io[0].status(IT.register(number.into()))
    };
    assert!((1..=128).all(|number| register(number) == SUCCESS));
    assert_eq!(register(129), 0x006 | DO_NOT_RETRY);
    let [mut first] = hosts(&lab);
    first.io[0].ok(IT.preempt(1, EXCLUSIVE, 2));
    assert_eq!(register(129), SUCCESS);
}

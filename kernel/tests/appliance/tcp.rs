//! NVMe/TCP, with the native host. `odd_hosts` has the hosts that break its rules.

use erdma_model::Crash;
use kernel::StartError;
use nvmf::tcp::Settings;
use nvmf::wire::{Keyed, Sgl};

use crate::harness::*;

const DIGESTS: Settings = Settings {
    header_digest: true,
    data_digest: true,
    alignment: 31,
};

fn connect(lab: &Lab, settings: Settings, entries: u16) -> Controller {
    let mut options = lab.options_over_tcp(settings);
    (options.io_queues, options.io_entries) = (2, entries);
    lab.connect_with(options)
}

#[test]
fn data_of_every_size_crosses_between_the_transports() {
    for (cores, settings, steering) in [
        (1, Settings::default(), None),
        (3, DIGESTS, None),
        (3, DIGESTS, Some(Steering::Following)),
        (4, Settings::default(), Some(Steering::Hashing)),
    ] {
        let lab = Setup {
            steering,
            ..Setup::standard(cores, BOTH_PORTS)
        }
        .start();
        let before = lab.holdings();
        let (mut tcp, mut rdma) = (connect(&lab, settings, 32), lab.connect());
        for namespace in [RAM, FULL, BASIC] {
            let most = (1 << 20) / namespace.block as u32;
            for blocks in [1, 3, 8, 9, 62, most] {
                let [first, second] =
                    [0, 1].map(|it| namespace.pattern(it + blocks as u64, blocks));
                let mut write = namespace.write(7, &first);
                if first.len() <= 4096 {
                    write = write.carried(Carriage::InCapsule);
                }
                tcp.io[0].ok(write);
                assert_same(&rdma.io[0].data(namespace.read(7, blocks)), &first);
                tcp.io[1].ok(namespace.write(7, &second));
                assert_same(&tcp.io[0].data(namespace.read(7, blocks)), &second);
            }
        }
        drop((tcp, rdma));
        lab.assert_returns_to(before);
    }
}

#[test]
fn a_queue_goes_to_the_core_that_the_card_has_picked_and_then_needs_no_other() {
    for steering in [Steering::Following, Steering::Hashing] {
        let setup = Setup {
            steering: Some(steering),
            ..Setup::standard(5, BOTH_PORTS)
        };
        let lab = setup.start();
        let mut options = lab.options_over_tcp(Settings::default());
        // The host's ports count up. After these two, no I/O queue is hashed to the control core.
        options.io_queues = 1;
        drop(lab.connect_with(options.clone()));
        options.io_queues = 4;
        lab.pass(seconds(1));
        let mut controller = lab.connect_with(options);
        controller
            .io
            .iter_mut()
            .for_each(|it| it.ok(RAM.read(0, 1)));
        lab.stall_control();
        controller
            .io
            .iter_mut()
            .for_each(|it| it.ok(RAM.read(0, 64)));
    }
}

#[test]
fn a_full_queue_of_large_commands_gets_through_the_smallest_pool() {
    let more = format!("{BOTH_PORTS}[pool]\nmax = '1MiB'\nin_capsule = 0\n");
    let lab = Setup::standard(2, &more).start();
    let io = &mut connect(&lab, DIGESTS, 128).io[0];
    for namespace in [RAM_4K, FULL] {
        let data = |index: u64| namespace.pattern(index, 8);
        let written = io.together((0..128).map(|index| namespace.write(8 * index, &data(index))));
        assert!(written.iter().all(|reply| status_of(reply) == SUCCESS));
        let read = io.together((0..128).map(|index| namespace.read(8 * index, 8)));
        (0..)
            .zip(read)
            .for_each(|(index, reply)| assert_same(&reply.data, &data(index)));
    }
}

#[test]
fn a_lost_frame_costs_tens_of_milliseconds() {
    for cores in [1, 3] {
        let lab = Setup::standard(cores, BOTH_PORTS).start();
        let (io, data) = (
            &mut connect(&lab, DIGESTS, 32).io[0],
            RAM_4K.pattern(1, 256),
        );
        io.ok(RAM_4K.write(0, &data));
        let mut rng = fastrand::Rng::with_seed(1);
        lab.lose(move |_| rng.u8(..100) == 0);
        let mut time = |blocks: u32| {
            let start = lab.fabric.time();
            let expected = &data[..4096 * blocks as usize];
            assert_same(&io.data(RAM_4K.read(0, blocks)), expected);
            (lab.fabric.time() - start).as_millis()
        };
        let slowest = (0..300).map(|_| time(1)).max().unwrap();
        assert!((40..200).contains(&slowest), "{slowest} ms");
        let large = (0..8).map(|_| time(256)).sum::<u128>() / 8;
        assert!(large < 40, "{large} ms");
    }
}

#[test]
fn a_congested_link_is_not_flooded_again() {
    let lab = Setup::standard(1, BOTH_PORTS).start();
    let io = &mut connect(&lab, Settings::default(), 32).io[0];
    io.ok(RAM_4K.read(0, 256));
    let lost = std::rc::Rc::new(std::cell::Cell::new(0));
    let counter = lost.clone();
    lab.lose(move |frame| counter.replace(counter.get() + usize::from(frame.len() > 1000)) < 500);
    let id = io.submit(RAM_4K.read(0, 256)).unwrap();
    lab.turns(200);
    let window = lost.take();
    lab.pass(seconds(2));
    assert!(
        window > 20 && (2..8).contains(&lost.get()),
        "{window}, then {lost:?}"
    );
    lab.lose(|_| false);
    assert_eq!(status_of(&io.wait(id).unwrap()), SUCCESS);
}

#[test]
fn discovery_lists_both_transports_over_either() {
    let referral = "[[referral]]\naddress = '192.0.2.11'\ntransport = 'tcp'\n";
    let lab = Setup::standard(1, &format!("{BOTH_PORTS}{referral}")).start();
    for mut options in [lab.options(), lab.options_over_tcp(DIGESTS)] {
        (options.subsystem, options.io_queues) = (DISCOVERY.into(), 0);
        let log = (lab.connect_with(options).admin).data(Request::log(0x70, 0, 6 * 1024));
        assert_eq!(log.number(8, 8), 5);
        let entries = log[1024..].chunks(1024);
        // TRTYPE, SUBTYPE, TRSVCID and the first byte of TSAS.
        assert_eq!(
            Vec::from_iter(entries.map(|it| (it[0], it[2], it.text(32, 32), it[768]))),
            [
                (1, 3, "4420", 1),
                (3, 3, "4421", 0),
                (1, 2, "4420", 1),
                (3, 2, "4421", 0),
                (3, 1, "4420", 0),
            ]
        );
    }
}

#[test]
fn each_transport_has_its_own_sgls_and_its_own_controllers() {
    let lab = Setup::standard(1, BOTH_PORTS).start();
    let mut tcp = connect(&lab, Settings::default(), 32);
    let sgls = tcp.admin.data(identify_controller()).number(536, 4);
    assert_eq!(sgls, 1 | 1 << 20 | 1 << 21);
    let keyed = Sgl::keyed(Keyed {
        address: 0,
        length: 512,
        key: 1,
        invalidate: false,
    });
    const SGL_TYPE: u16 = 0x011 | DO_NOT_RETRY;
    assert_eq!(tcp.io[0].status(RAM.read(0, 1).forge(keyed)), SGL_TYPE);
    assert_eq!(
        tcp.io[0].status(RAM.read(0, 1).claim(1 << 24 | 512)),
        INVALID_FIELD
    );
    let too_long = RAM.write(0, &[1; 8192]).carried(Carriage::InCapsule);
    assert_eq!(tcp.io[0].status(too_long), 0x016 | DO_NOT_RETRY);
    assert!(tcp.io[0].data(RAM.read(0, 16)).is_zero());

    let mut rdma = lab.connect();
    assert_eq!(
        rdma.io[0].status(RAM.read(0, 1).forge(Sgl::streamed(512))),
        SGL_TYPE
    );
    tcp.io.pop();
    let joining = tcp.options.connect_command(2, 32, tcp.id);
    assert_eq!(
        lab.open(2, 32, tcp.id).status(joining),
        0x182 | DO_NOT_RETRY
    );
}

#[test]
fn a_machine_without_an_adapter_serves_tcp_alone_and_says_so() {
    let setup = |more| Setup {
        has_adapter: false,
        ..Setup::standard(2, more)
    };
    assert_eq!(setup("").try_start().err(), Some(StartError::NoAdapter));
    let lab = setup(BOTH_PORTS).start();
    let mut controller = connect(&lab, DIGESTS, 32);
    controller.io[0].ok(FULL.write(0, &FULL.pattern(1, 2)));
    assert_same(&controller.io[1].data(FULL.read(0, 2)), &FULL.pattern(1, 2));
    let console = console();
    assert!(console.contains("no erdma adapter: serving TCP alone"));
    assert!(console.contains("4421 over TCP") && !console.contains("over RDMA"));
    assert!(Queue::open(&lab.host(), TARGET, &QueueOptions::new(0, 32, 0)).is_err());

    let mut only_rdma = lab.control().config().clone();
    only_rdma.ports.pop();
    let refusal = lab.control().check_change(&only_rdma, true).unwrap_err();
    assert!(refusal.cause.contains("no TCP port"), "{refusal}");
}

#[test]
fn tcp_goes_on_through_a_reset_of_the_adapter() {
    let lab = Setup::standard(3, BOTH_PORTS).start();
    let (mut tcp, _rdma) = (connect(&lab, DIGESTS, 32), lab.connect());
    lab.adapter.crash(Crash::Reported);
    for round in 0.. {
        assert!(round < 100);
        let has_been_reset = lab.control().adapter_resets() > 0;
        tcp.io[0].ok(RAM.write(0, &RAM.pattern(round, 9)));
        assert_same(&tcp.io[1].data(RAM.read(0, 9)), &RAM.pattern(round, 9));
        if has_been_reset {
            break;
        }
        lab.pass(seconds(1) / 10);
    }
}

#[test]
fn tcp_load_holds_up_no_rdma_read_set_up_or_keep_alive() {
    let lab = Setup::standard(1, BOTH_PORTS).start();
    let mut loaded = connect(&lab, Settings::default(), 64);
    let other = lab.add_host(2);
    let mut options = lab.options();
    options.host = "nqn.2026-12.example.host:other".into();
    let mut reader = Lab::connect_from(&other, options);
    for queue in &mut loaded.io {
        (0..64).for_each(|_| _ = queue.submit(RAM_4K.read(0, 256)).unwrap());
    }
    let mut served = 0;
    let mut meanwhile = |condition: &mut dyn FnMut() -> bool| {
        let before = served;
        lab.until(|| {
            for queue in &mut loaded.io {
                served += std::iter::from_fn(|| queue.poll().unwrap()).count();
            }
            condition()
        });
        served - before
    };
    let start = lab.fabric.time();
    meanwhile(&mut || lab.fabric.time() > start + seconds(1) / 100);
    reader.io[0].submit(RAM.read(0, 1)).unwrap();
    let during_read = meanwhile(&mut || reader.io[0].poll().unwrap().is_some());
    loaded.admin.submit(keep_alive()).unwrap();
    let during_keep_alive = meanwhile(&mut || loaded.admin.poll().unwrap().is_some());
    let queue = Queue::dial(&other, TARGET, &QueueOptions::new(0, 32, 0)).unwrap();
    let during_set_up = meanwhile(&mut || matches!(queue.state(), State::Open(_)));
    assert!((1..64).contains(&served), "the load lasted: {served}");
    let waits = [during_read, during_keep_alive, during_set_up];
    assert!(waits.iter().all(|&reads| reads <= 6), "{waits:?}");
}

#[test]
fn reads_that_wait_for_a_slow_host_return_nothing_that_was_written_after_it_lost_access() {
    const INACCESSIBLE: u16 = 0x302;
    let more = format!("{BOTH_PORTS}[pool]\nmax = '4MiB'\n");
    let lab = Setup::standard(2, &more).start();
    let io = &mut connect(&lab, Settings::default(), 32).io[0];
    let ids = Vec::from_iter((0..8).map(|_| io.submit(RAM_4K.read(0, 256)).unwrap()));
    lab.turns(100);
    let group = "ana_group = [{ id = 1, state = 'inaccessible' }]\nshared = false\n";
    crate::ana::apply(&lab, &format!("{STANDARD}{group}{more}"));
    crate::ana::apply(&lab, &format!("{STANDARD}{more}"));
    let mut options = lab.options();
    options.host = "nqn.2026-12.example.host:writer".into();
    lab.connect_with(options).io[0].ok(RAM_4K.write(0, &RAM_4K.pattern(1, 256)));
    let replies = Vec::from_iter(ids.into_iter().map(|id| io.wait(id).unwrap()));
    assert!(
        replies[..2]
            .iter()
            .all(|it| status_of(it) == SUCCESS && it.data.is_zero())
    );
    assert!(replies[2..].iter().all(|it| status_of(it) == INACCESSIBLE));
}

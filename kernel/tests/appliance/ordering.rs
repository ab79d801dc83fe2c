//! Writes are ordered by their ranges: an old one never lands on a newer one, and nothing else waits.

use drivers::Action;
use nvmf::tcp::Settings;

use crate::harness::*;

const ABORTED: u16 = 0x007;

fn start(cores: usize) -> Lab {
    Setup::standard(cores, BOTH_PORTS).start()
}

/// The native host sends a write's data over TCP only while its queue is polled.
fn over_tcp(lab: &Lab) -> Controller {
    lab.connect_with(lab.options_over_tcp(Settings::default()))
}

fn other_host(lab: &Lab) -> Controller {
    let mut options = lab.options();
    options.host = "nqn.2026-12.example.host:other".into();
    Lab::connect_from(&lab.add_host(2), options)
}

fn abort(controller: &mut Controller, command_id: u16) -> bool {
    let request = Request::new(0x08).dword::<10>(u32::from(command_id) << 16 | 1);
    controller.admin.result(request) & 1 == 0
}

#[test]
fn a_command_whose_data_comes_late_spares_what_its_host_has_written_since() {
    for (cores, namespace) in [1, 3].into_iter().flat_map(|it| WRITABLE.map(|of| (it, of))) {
        let lab = start(cores);
        let (mut slow, mut quick) = (over_tcp(&lab), lab.connect());
        let [source, old, new] = [1, 2, 3].map(|seed| namespace.pattern(seed, 16));
        let (size, new) = (namespace.block, &new[..4 * namespace.block]);
        quick.io[0].ok(namespace.write(100, &source));
        let mut late = vec![(namespace.write(0, &old), old), (namespace.copy(&[(100, 16)], 0), source)];
        if [RAM, RAM_4K].contains(&namespace) {
            late.push((namespace.deallocate(&[(0, 16)]), vec![0; 16 * size]));
        }
        for (request, mut expected) in late {
            let id = slow.io[0].submit(request).unwrap();
            lab.turns(50);
            quick.io[0].ok(namespace.write(5, new));
            slow.io[0].wait(id).unwrap().ok().unwrap();
            expected[5 * size..][..new.len()].copy_from_slice(new);
            assert_same(&quick.io[0].data(namespace.read(0, 16)), &expected);
        }
    }
}

#[test]
fn a_write_that_a_stalled_core_has_yet_to_see_never_lands_on_its_successors() {
    let lab = start(3);
    let mut old = lab.connect();
    let core = lab.control().io_queues().position(|it| it == 1);
    lab.stall_core(core);
    old.io[0].submit(RAM.write(0, &RAM.pattern(1, 1))).unwrap();
    lab.turns(50);

    let mut new = Controller::connect_admin(&lab.host(), lab.options()).unwrap();
    new.enable().unwrap();
    let mut io = lab.open(1, 32, new.id);
    let connect = lab.options().connect_command(1, 32, new.id);
    let id = io.submit(connect).unwrap();
    lab.turns(500);
    assert!(io.poll().unwrap().is_none(), "Connect did not wait");
    lab.stall_core(None);
    io.wait(id).unwrap().ok().unwrap();
    io.ok(RAM.write(0, &RAM.pattern(2, 1)));
    lab.turns(200);
    assert_same(&io.data(RAM.read(0, 1)), &RAM.pattern(2, 1));
}

#[test]
fn a_durable_write_that_a_cached_one_has_passed_is_durable_too() {
    let lab = start(3);
    let (mut slow, mut quick) = (over_tcp(&lab), lab.connect());
    let id = slow.io[0].submit(FULL_CACHED.write(0, &[1; 4096]).dword::<12>(FUA)).unwrap();
    lab.turns(50);
    quick.io[0].ok(FULL_CACHED.write(0, &[2; 4096]));
    slow.io[0].wait(id).unwrap().ok().unwrap();
    assert_eq!(lab.full_drive().durable_block(2, 0), Some(vec![2; 4096]));
}

#[test]
fn a_fused_pair_whose_data_comes_late_never_lands_on_a_newer_write() {
    for namespace in [RAM, FULL] {
        let lab = start(3);
        let (mut slow, mut quick) = (over_tcp(&lab), lab.connect());
        let [zeroes, old] = [0, 1].map(|byte| vec![byte; namespace.block]);
        let ids = namespace.swap(0, &zeroes, &old).map(|it| slow.io[0].submit(it).unwrap());
        lab.turns(50);
        // The comparison would still succeed.
        quick.io[0].ok(namespace.write(0, &zeroes));
        assert!(ids.iter().all(|&id| status_of(&slow.io[0].wait(id).unwrap()) != SUCCESS));
        assert_same(&quick.io[0].data(namespace.read(0, 1)), &zeroes);
    }
}

#[test]
fn abort_ends_a_command_that_has_not_reached_its_drive() {
    let lab = start(3);
    let mut controller = over_tcp(&lab);
    let withheld = controller.io[0].submit(FULL.write(0, &[1; 64 << 10])).unwrap();
    lab.turns(50);
    assert!(abort(&mut controller, withheld));
    assert_eq!(status_of(&controller.io[0].wait(withheld).unwrap()) & !DO_NOT_RETRY, ABORTED);
    // The data that the host sent after all has been dropped, and the connection goes on.
    assert!(controller.io[0].data(FULL.read(0, 16)).is_zero());

    let mut controller = lab.connect();
    lab.full_drive().stall();
    let [held, waiting] = [1, 2].map(|byte| controller.io[0].submit(FULL.write(0, &[byte; 4096])).unwrap());
    lab.turns(50);
    assert!(!abort(&mut controller, held) && abort(&mut controller, waiting));
    assert_eq!(status_of(&controller.io[0].wait(waiting).unwrap()) & !DO_NOT_RETRY, ABORTED);
    lab.full_drive().resume();
    controller.io[0].wait(held).unwrap().ok().unwrap();
    assert_same(&controller.io[0].data(FULL.read(0, 1)), &[1; 4096]);
}

#[test]
fn only_a_write_that_overlaps_waits_for_a_closed_queue_or_a_fused_pair() {
    for story in ["closed", "fused"] {
        let lab = start(3);
        let (mut first, mut other) = (lab.connect(), other_host(&lab));
        lab.full_drive().stall();
        match story {
            "closed" => _ = first.io[0].submit(FULL.write(7, &[1; 4096])),
            _ => _ = FULL.swap(7, &[0; 4096], &[1; 4096]).map(|it| first.io[0].submit(it)),
        }
        lab.until(|| lab.full_drive().outstanding() == 1);
        lab.full_drive().let_new_requests_pass();
        let _open = (story == "fused").then_some(first);
        lab.turns(100);

        let io = &mut other.io[0];
        let overlapping = io.submit(FULL.write(6, &[2; 8192])).unwrap();
        io.ok(FULL.write(8, &[3; 4096]));
        io.ok(FULL.read(7, 1));
        lab.turns(100);
        assert!(io.poll().unwrap().is_none(), "{story}");
        lab.full_drive().resume();
        io.wait(overlapping).unwrap().ok().unwrap();
        assert_same(&io.data(FULL.read(6, 2)), &[2; 8192]);
    }
}

#[test]
fn the_children_of_a_large_command_are_in_the_drive_together() {
    let lab = start(2);
    let io = &mut lab.connect().io[0];
    for request in [FULL.write(0, &FULL.pattern(1, 256)), FULL.read(0, 256)] {
        lab.full_drive().stall();
        let id = io.submit(request).unwrap();
        lab.until(|| lab.full_drive().outstanding() == 8);
        lab.full_drive().resume();
        io.wait(id).unwrap().ok().unwrap();
    }
    let reads = lab.full_drive().history().into_iter().filter(|it| it.action == Action::Read);
    assert_eq!(reads.count(), 8);
}

/// The adapter takes a read's bytes long after the appliance has answered it.
#[test]
fn a_read_that_its_host_leaves_unsent_keeps_its_bytes_and_holds_up_no_writer() {
    for cores in [1, 3] {
        let lab = Setup::standard(cores, &format!("{BOTH_PORTS}[pool]\nmax = '8MiB'")).start();
        let before = lab.holdings();
        let (mut rdma, mut tcp, mut writer) = (lab.connect(), over_tcp(&lab), other_host(&lab));
        let old = RAM.pattern(1, 1024);
        writer.io[0].ok(RAM.write(0, &old));
        let stall = |is_stalled| {
            let host = lab.host_adapter();
            (host.qp_numbers().into_iter()).for_each(|it| lab.fabric.stall_qp(&host, it, is_stalled));
        };
        stall(true);
        let ids = [&mut rdma, &mut tcp].map(|it| it.io[0].submit(RAM.read(0, 1024)).unwrap());
        lab.turns(100);
        let start = lab.fabric.time();
        for round in 2..100 {
            writer.io[0].ok(RAM.write(round % 2, &RAM.pattern(round, 1024)));
        }
        assert!(lab.fabric.time() - start < seconds(1));
        stall(false);
        for (reader, id) in [&mut rdma, &mut tcp].into_iter().zip(ids) {
            assert_same(&reader.io[0].wait(id).unwrap().ok().unwrap().data, &old);
        }
        drop((rdma, tcp, writer));
        lab.assert_returns_to(before);
    }
}

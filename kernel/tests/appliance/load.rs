//! Full queues and scarce resources.

use std::collections::HashMap;

use fastrand::Rng;

use crate::harness::*;

/// Random reads and writes that keep one queue full, each in a range of its own, with every read
/// checked against the last write.
struct Job<'a> {
    queue: &'a mut Queue,
    idle: Vec<Range>,
    busy: HashMap<u16, Range>,
    finished: usize,
}

struct Range {
    namespace: Namespace,
    first: u64,
    contents: Vec<u8>,
}

impl<'a> Job<'a> {
    /// Job number `index` works on `namespaces` in turn, in ranges of `bytes`.
    fn new(queue: &'a mut Queue, index: usize, namespaces: &[Namespace], bytes: usize) -> Self {
        let depth = queue.room();
        let range = |slot: usize| {
            let namespace = namespaces[slot % namespaces.len()];
            let first = (slot / namespaces.len() * bytes / namespace.block) as u64;
            Range {
                namespace,
                first,
                contents: vec![0; bytes],
            }
        };
        let idle = (index * depth..).take(depth).map(range).collect();
        Self {
            queue,
            idle,
            busy: HashMap::new(),
            finished: 0,
        }
    }

    fn collect(&mut self) {
        while let Some(reply) = self.queue.poll().unwrap() {
            let range = self.busy.remove(&reply.id()).unwrap();
            let data = reply.ok().unwrap().data;
            assert_same(&data, &range.contents[..data.len()]);
            self.idle.push(range);
            self.finished += 1;
        }
    }

    fn refill(&mut self, rng: &mut Rng) {
        for mut range in self.idle.drain(..) {
            let Range {
                namespace,
                first,
                contents,
            } = &mut range;
            let most = contents.len() / namespace.block;
            let blocks = [1, most, rng.usize(1..=most)][rng.usize(..3)];
            let request = if rng.bool() {
                namespace.read(*first, blocks as u32)
            } else {
                let data = &mut contents[..blocks * namespace.block];
                rng.fill(data);
                let in_capsule = data.len() <= 4096 && rng.bool();
                namespace.write(*first, data).carried(if in_capsule {
                    Carriage::InCapsule
                } else {
                    Carriage::KeyedInvalidate
                })
            };
            self.busy.insert(self.queue.post(request).unwrap(), range);
        }
        self.queue.ring();
    }
}

/// Keeps every queue full until each has finished `commands`, so one that starves fails the test.
fn verify(
    lab: &Lab,
    queues: &mut [Queue],
    namespaces: &[Namespace],
    bytes: usize,
    commands: usize,
    mut meanwhile: impl FnMut(),
) {
    let mut rng = Rng::with_seed(lab.setup.seed);
    let job = |(index, queue)| Job::new(queue, index, namespaces, bytes);
    let mut jobs: Vec<_> = queues.iter_mut().enumerate().map(job).collect();
    lab.until(|| {
        jobs.iter_mut().for_each(Job::collect);
        let least = jobs.iter().map(|job| job.finished).min().unwrap();
        assert!(
            jobs.iter().all(|job| job.finished < 20 * commands),
            "a queue starves"
        );
        if least < commands {
            jobs.iter_mut().for_each(|job| job.refill(&mut rng));
        }
        meanwhile();
        jobs.iter().all(|job| job.busy.is_empty())
    });
}

#[test]
fn full_queues_on_every_kind_of_namespace() {
    for cores in [1, 2, 4] {
        let lab = Setup::standard(cores, "").start();
        verify(
            &lab,
            &mut lab.connect_queues(3, 128).io,
            &WRITABLE,
            32 << 10,
            500,
            || {},
        );
        assert_eq!(
            lab.adapter.counters().held_sends,
            0,
            "the host was never short of receives"
        );
    }
}

#[test]
fn a_command_never_finds_the_appliance_without_a_receive() {
    let lab = Lab::standard();
    lab.fabric
        .configure(|settings| settings.missing_receive_is_fatal = true);
    for entries in [2, 7, 128] {
        let io = &mut lab.connect_queues(1, entries).io[0];
        for _ in 0..20 {
            let read = |n| [RAM_4K, FULL][usize::from(n % 2)].read(0, 1);
            assert!(
                io.together((0..entries).map(read))
                    .into_iter()
                    .all(|reply| reply.ok().is_ok())
            );
        }
    }
}

#[test]
fn cores_share_a_drives_only_queue_fairly() {
    let lab = Setup::standard(5, "").start();
    verify(
        &lab,
        &mut lab.connect_queues(4, 32).io,
        &[BASIC_CACHED],
        8 << 10,
        200,
        || {},
    );
}

#[test]
fn the_smallest_pool_serves_every_job_and_the_admin_queue() {
    for cores in [1, 3] {
        let lab = Setup::standard(cores, "[pool]\nmax = '1MiB'").start();
        let Controller { admin, io, .. } = &mut lab.connect_queues(8, 4);
        let mut turns = 0;
        verify(&lab, io, &[FULL_CACHED], 1 << 20, 8, || {
            turns += 1;
            if turns % 50 == 0 {
                let asked = lab.fabric.time();
                admin.ok(identify_controller());
                assert!(lab.fabric.time() - asked < Duration::from_millis(5));
            }
        });
    }
}

#[test]
fn the_pool_grows_to_a_hosts_share_and_shrinks_when_idle() {
    const PAGES_PER_MIB: usize = 256;
    let pool = "[pool]\nunit = '1MiB'\nmin = '2MiB'\nmax = '16MiB'";
    let one_drive = format!(
        "nqn = '{SUBSYSTEM}'\nallow_any_host = true\nnamespace = [{{ id = 3, drive = 'FULL' }}]"
    );
    let lab = Setup {
        cores: 2,
        ..Setup::new(&format!("[[subsystem]]\n{one_drive}\n{pool}"))
    }
    .start();
    let io = &mut lab.connect().io[0];
    let idle = lab.adapter.frames_in_use();
    let mut most = idle;
    let ids: Vec<_> = (0..32)
        .map(|_| io.submit(FULL.read(0, 256)).unwrap())
        .collect();
    lab.until(|| {
        most = most.max(lab.adapter.frames_in_use());
        while io.poll().unwrap().is_some() {}
        io.room() == ids.len()
    });
    assert_eq!(most - idle, 6 * PAGES_PER_MIB);
    lab.pass(seconds(60));
    assert_eq!(lab.adapter.frames_in_use(), idle);
}

#[test]
fn scattered_memory_serves_as_well() {
    let lab = Lab::standard();
    lab.adapter.fragment();
    verify(
        &lab,
        &mut lab.connect_queues(2, 128).io,
        &[FULL, RAM],
        32 << 10,
        200,
        || {},
    );
}

#[test]
fn a_full_appliance_refuses_one_more_host_and_disturbs_nobody() {
    let lab = Setup {
        memory: 24 << 20,
        ..Setup::new(STANDARD)
    }
    .start();
    let before = lab.holdings();
    let mut options = lab.options();
    (options.io_queues, options.io_entries) = (4, 128);
    let mut controllers = Vec::new();
    let refusal = loop {
        match Controller::connect(&lab.host(), options.clone()) {
            Ok(controller) => controllers.push(controller),
            Err(error) => break error,
        }
    };
    assert!(matches!(refusal, Error::Failed { status, .. } if status.bits() == 0x181));
    assert!(controllers.len() > 4);

    let mut queues: Vec<_> = controllers.iter_mut().flat_map(|it| &mut it.io).collect();
    let write = FULL_CACHED.write(0, &[1; 4096]);
    for queue in &mut queues {
        // Each write takes keys of the host's own adapter, which has too few for all.
        for entry in 0..128 {
            queue
                .submit(if entry % 16 == 0 {
                    write.clone()
                } else {
                    FULL.verify(0, 1)
                })
                .unwrap();
        }
    }
    lab.until(|| {
        for queue in &mut queues {
            while queue
                .poll()
                .unwrap()
                .is_some_and(|reply| reply.ok().map(drop) == Ok(()))
            {}
        }
        queues.iter().all(|queue| queue.room() == 128)
    });
    for controller in &mut controllers {
        assert!(
            controller.admin.data(Request::log(0x01, 0, 64)).is_zero(),
            "a command failed"
        );
    }
    drop(controllers);
    lab.assert_returns_to(before);
}

#[test]
fn busy_queues_leave_keys_for_later_hosts() {
    let lab = Setup {
        memory: 1 << 30,
        ..Setup::standard(2, "[pool]\nin_capsule = 0")
    }
    .start();
    let mut options = lab.options();
    (options.io_queues, options.io_entries) = (56, 128);
    let mut controllers = Vec::new();
    // If each of these queues got all the keys that it can use, the adapter would have none left.
    for number in 2..7 {
        let mut controller = Lab::connect_from(&lab.add_host(number), options.clone());
        for queue in &mut controller.io {
            queue.together((0..128).map(|block| RAM.write(block, &[1; 512])));
        }
        controllers.push(controller);
    }
    lab.connect_queues(128, 8).io[127].ok(RAM.write(0, &[1; 512]));
}

//! A host that keeps all its queues full of valid commands for the control core.

use fastrand::Rng;
use nvmf::tcp::Settings;

use crate::harness::*;
use crate::heap;

/// What the firmware keeps for its heap when all other memory is in use.
const MOST_HEAP: usize = 4 << 20;
/// The host has about 4,600 commands outstanding, and a turn passes on 64 messages.
const MOST_TURNS: usize = 20;
const PROBES: usize = 100;

struct Unruly {
    host: Host,
    /// The first has I/O queues, and commands that cannot end.
    controllers: Vec<Controller>,
    /// Connections for the last, which send nothing but Connects.
    joining: Vec<(Queue, Request)>,
    answers: usize,
}

impl Unruly {
    fn connect(lab: &Lab, mut options: ControllerOptions) -> Self {
        let host = lab.add_host(20);
        options.host = "nqn.2026-12.example.host:unruly".into();
        (options.io_queues, options.io_entries) = (48, 8);
        let mut first = Lab::connect_from(&host, options.clone());
        lab.basic_drive().stall();
        first.io[0].submit(BASIC.read(7, 1)).unwrap();
        for half in BASIC.swap(8, &[0; 512], &[1; 512]) {
            first.io[0].submit(half).unwrap();
        }
        lab.turns(100);
        let mut controllers = vec![first];
        for _ in 0..3 {
            let mut controller = Controller::connect_admin(&host, options.clone()).unwrap();
            controller.enable().unwrap();
            controllers.push(controller);
        }
        let id = controllers[3].id;
        let open = |queue_id| {
            let queue = Queue::open(&host, options.target, &options.queue(queue_id, 128, id));
            (queue.unwrap(), options.connect_command(queue_id, 128, id))
        };
        Self {
            joining: (1..=32).map(open).collect(),
            host,
            controllers,
            answers: 0,
        }
    }

    /// Fills every queue, each with a run of one kind of command.
    fn flood(&mut self, rng: &mut Rng) {
        for controller in &mut self.controllers {
            let kind = rng.u8(..8);
            fill(&mut controller.admin, |number| match kind {
                0 => identify_controller(),
                1 => Request::log(0x02, 0, 512).namespace(u32::MAX),
                2 => Request::log(0x0c, 0, 64 << 10),
                3 => Request::set_feature(0x06, number % 2),
                4 => Request::new(0x08).dword::<10>(number << 16 | 1),
                _ => Request::set_feature(0x16, 0).send([number as u8 % 2; 512]),
            });
            let report = Request::new(0x0e).namespace(RAM.id).receive(4096);
            for queue in &mut controller.io {
                fill(queue, |_| report.clone().dword::<10>(1023).dword::<11>(1));
            }
        }
        for (queue, connect) in &mut self.joining {
            fill(queue, |_| connect.clone());
        }
    }

    fn take_answers(&mut self) {
        let controllers = self.controllers.iter_mut();
        let queues = controllers.flat_map(|it| it.io.iter_mut().chain([&mut it.admin]));
        for queue in queues.chain(self.joining.iter_mut().map(|(queue, _)| queue)) {
            while let Ok(Some(_)) = queue.poll() {
                self.answers += 1;
            }
        }
    }
}

fn fill(queue: &mut Queue, make: impl Fn(u32) -> Request) {
    // A connection that the appliance has dropped takes no more.
    (0..queue.room() as u32).for_each(|number| _ = queue.post(make(number)));
    queue.ring();
}

/// One turn, on a fabric that keeps nobody waiting. Only the appliance's heap is counted.
fn turn(lab: &Lab, unruly: &mut Unruly) {
    lab.fabric.advance(Duration::from_micros(250));
    unruly.host.step();
    lab.fabric.run();
    heap::counting(|| lab.step_cores());
    lab.fabric.run();
    unruly.take_answers();
}

/// How many turns the answer takes.
fn latency(lab: &Lab, unruly: &mut Unruly, queue: &mut Queue, request: Request) -> usize {
    queue.submit(request).unwrap();
    let is_answered = |_: &usize| {
        turn(lab, unruly);
        queue.poll().unwrap().map(|it| it.ok().unwrap()).is_some()
    };
    (1..10_000).find(is_answered).expect("an answer")
}

#[test]
fn long_runs_of_valid_commands_leave_the_heap_and_another_hosts_latency_bounded() {
    let mut figures = Vec::new();
    for seed in 0..4 {
        let more = format!("{BOTH_PORTS}[pool]\nin_capsule = 0\n");
        let setup = Setup {
            seed,
            memory: 1 << 30,
            ..Setup::standard(1 + seed as usize / 2 * 2, &more)
        };
        let (lab, mut rng) = (setup.start(), Rng::with_seed(seed));
        let options = match seed % 2 {
            0 => lab.options(),
            _ => lab.options_over_tcp(Settings::default()),
        };
        let Controller { admin, io, .. } = &mut lab.connect();
        let mut unruly = Unruly::connect(&lab, options);
        let mut slowest = 0;
        let growth = heap::growth_during(|| {
            for _ in 0..PROBES {
                if rng.u8(..4) == 0 {
                    unruly.flood(&mut rng);
                }
                let (queue, request) = match rng.u8(..3) {
                    0 => (&mut *admin, keep_alive()),
                    1 => (&mut *admin, identify_controller()),
                    _ => (&mut io[0], FULL.read(0, 1)),
                };
                slowest = slowest.max(latency(&lab, &mut unruly, queue, request));
                (0..rng.u8(..20)).for_each(|_| turn(&lab, &mut unruly));
            }
        });
        let answers = unruly.answers;
        println!("seed {seed}: {growth} bytes, {slowest} turns, {answers} answers");
        figures.push((growth, slowest));
        assert!(answers > 5000, "seed {seed}: the flood was not served");
    }
    for (growth, slowest) in figures {
        assert!(growth <= MOST_HEAP && slowest <= MOST_TURNS);
    }
}

/// Register, Acquire or Release, for a Write Exclusive reservation under the key 1.
fn reservation_command(opcode: u8, namespace: u32) -> Request {
    let (control, keys) = match opcode {
        0x0d => (0, [0, 1]),
        _ => (1 << 8, [1, 0]),
    };
    let request = Request::new(opcode)
        .namespace(namespace)
        .dword::<10>(control);
    request.send(keys.map(u64::to_le_bytes).concat())
}

#[test]
fn reservations_among_many_controllers_and_namespaces_leave_heap_and_latency_bounded() {
    let namespaces = String::from_iter((1..=512).map(|id| format!("{{ id = {id}, ram = '4K' }},")));
    let config = format!(
        "pool.in_capsule = 0\n[[subsystem]]\nnqn = '{SUBSYSTEM}'\nallow_any_host = true\n\
         namespace = [{namespaces}]"
    );
    let setup = Setup {
        memory: 1 << 30,
        ..Setup::new(&config)
    };
    let (lab, mut rng) = (setup.start(), Rng::with_seed(1));
    let Controller { admin, io, .. } = &mut lab.connect();
    let host = lab.add_host(20);
    // Under each identifier it is another registrant, which the others' reservations shut out.
    let connect = |number| {
        let mut options = lab.options();
        options.host = "nqn.2026-12.example.host:unruly".into();
        (options.host_id, options.io_queues, options.io_entries) = ([number; 16], 1, 8);
        Lab::connect_from(&host, options)
    };
    let mut unruly = Unruly {
        controllers: (1..=100).map(connect).collect(),
        host,
        joining: Vec::new(),
        answers: 0,
    };
    // Each has a namespace to itself, so that its commands change what all the others may do.
    for (controller, id) in unruly.controllers.iter_mut().zip(2..) {
        controller.io[0].ok(reservation_command(0x0d, id));
    }
    let mut slowest = 0;
    let growth = heap::growth_during(|| {
        for _ in 0..PROBES {
            for (controller, id) in unruly.controllers.iter_mut().zip(2..) {
                let opcodes = [0x11, 0x15, 0x11, 0x15, 0x0d];
                fill(&mut controller.io[0], |it| {
                    reservation_command(opcodes[it as usize % 5], id)
                });
            }
            let (queue, request) = match rng.u8(..3) {
                0 => (&mut *admin, keep_alive()),
                1 => (&mut io[0], reservation_command(0x0d, RAM.id)),
                _ => (&mut io[0], RAM.read(0, 1)),
            };
            slowest = slowest.max(latency(&lab, &mut unruly, queue, request));
        }
    });
    let answers = unruly.answers;
    println!("{growth} bytes, {slowest} turns, {answers} answers");
    assert!(answers > 1000, "the flood was not served");
    // No two of these controllers can share a view. Each is charged for its own and the one before.
    let views = 2 * unruly.controllers.len() * 512 * size_of::<nvmf::Namespace>();
    assert!(growth <= views && slowest <= MOST_TURNS);
}

//! Devices on one fabric, and QPs that are connected without a network.

use erdma::{
    Access, Completion, Cq, CqOptions, Device, DeviceOptions, Error, FastRegion, Fault, Frames,
    Machine, Memory, PAGE_SIZE, Path, Pd, Pending, Qp, QpOptions, Region,
};
use erdma_model::{Fabric, Function, Settings};
use std::net::SocketAddrV4;
use std::time::Duration;

pub const ALL: Access = Access::all();
const MEMORY: usize = 96 << 20;

/// A fabric that fails the test if a driver broke a rule, up to and including its last drop.
pub struct Strict(pub Fabric);

impl Strict {
    pub fn new() -> Self {
        Self::with(|_| {})
    }

    pub fn roce() -> Self {
        Self::with(|settings| settings.roce = true)
    }

    pub fn with(change: impl FnOnce(&mut Settings)) -> Self {
        let fabric = Fabric::new();
        fabric.configure(|settings| settings.remote_fault_is_violation = true);
        fabric.configure(change);
        fabric.set_tick(Duration::from_micros(100));
        Self(fabric)
    }

    pub fn function(&self, number: u8) -> Function {
        self.0.add_function(mac(number), MEMORY)
    }

    pub fn node(&self, number: u8) -> Node {
        Node::open(self.function(number), DeviceOptions::default())
    }

    pub fn pair(&self) -> (Node, Node) {
        (self.node(1), self.node(2))
    }
}

impl Drop for Strict {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.0.assert_clean();
        }
    }
}

pub fn mac(number: u8) -> [u8; 6] {
    [0x52, 0x54, 0, 0x12, 0x34, number]
}

pub struct Node {
    pub function: Function,
    pub pd: Pd,
    pub device: Device<Function>,
}

impl Node {
    pub fn open(function: Function, options: DeviceOptions) -> Self {
        let device = Device::open(function.clone(), options).unwrap();
        let pd = device.create_pd().unwrap();
        Self {
            function,
            pd,
            device,
        }
    }

    pub fn run<T>(
        &mut self,
        start: impl FnOnce(&Device<Function>, &Pd) -> Pending<T>,
    ) -> Result<T, Error> {
        self.device.wait(start(&self.device, &self.pd))
    }

    pub fn cq(&mut self, entries: usize) -> Cq<Function> {
        let options = CqOptions::new(entries);
        self.run(|device, _| device.create_cq(options)).unwrap()
    }

    pub fn qp(&mut self, cq: &Cq<Function>, options: QpOptions) -> Result<Qp<Function>, Error> {
        self.run(|device, pd| device.create_qp(pd, cq.handle(), options))
    }

    pub fn end(&mut self, options: QpOptions) -> End {
        let cq = self.cq(options.cq_entries());
        let qp = self.qp(&cq, options).unwrap();
        End { qp, cq }
    }

    pub fn memory(&self, size: usize) -> Memory {
        Memory::allocate(&self.function, size).unwrap()
    }

    pub fn buffer(&mut self, size: usize, access: Access) -> (Memory, Region) {
        let memory = self.memory(size);
        let region = self.run(|device, pd| device.register(pd, &memory, ..size, access));
        (memory, region.unwrap())
    }

    pub fn fast_region(&mut self, max_pages: usize) -> FastRegion {
        self.run(|device, pd| device.create_fast_region(pd, max_pages))
            .unwrap()
    }

    /// Steps until every command, those of dropped objects included, has ended.
    pub fn settle(&mut self) {
        while self.device.is_busy() {
            self.device.step();
        }
    }

    /// All that could leak.
    pub fn census(&self) -> (usize, erdma::Objects, erdma_model::Objects) {
        let frames = self.function.frames_in_use();
        (frames, self.device.objects(), self.function.objects())
    }
}

/// A QP with a CQ of its own.
pub struct End {
    pub qp: Qp<Function>,
    pub cq: Cq<Function>,
}

impl End {
    /// Retires every completion there is.
    pub fn reap(&mut self) -> Vec<(u32, Completion)> {
        let completions = std::iter::from_fn(|| self.cq.poll());
        let retire = |completion| (self.qp.complete(&completion).unwrap(), completion);
        completions.map(retire).collect()
    }

    pub fn statuses(&mut self) -> Vec<(u32, Result<(), Fault>)> {
        let reaped = self.reap().into_iter();
        reaped.map(|(token, it)| (token, it.status())).collect()
    }

    /// Retires the only completion there is, which must be a success.
    #[track_caller]
    pub fn one(&mut self) -> Completion {
        let [(_, completion)] = self.reap().try_into().unwrap();
        assert_eq!(completion.status(), Ok(()));
        completion
    }
}

pub fn connect(a: (&mut Node, &Qp<Function>), b: (&mut Node, &Qp<Function>)) {
    let address = |(node, qp): &(&mut Node, &Qp<Function>)| {
        let host = node.device.info().mac[5];
        SocketAddrV4::new([192, 0, 2, host].into(), qp.number() as u16)
    };
    let path = |from, to: &(&mut Node, &Qp<Function>)| {
        let mut path = Path::new(address(from), address(to), to.1.handle().cookie());
        (path.send_next, path.receive_next) = (from.1.number(), to.1.number());
        path.congestion_control = 1;
        path
    };
    let paths = [path(&a, &b), path(&b, &a)];
    for ((node, qp), path) in [a, b].into_iter().zip(paths) {
        node.device.wait(qp.handle().connect(&path)).unwrap();
    }
}

/// Two connected ends, of which the first has `options`.
pub fn link_with(a: &mut Node, b: &mut Node, options: QpOptions) -> (End, End) {
    let ends = (a.end(options), b.end(QpOptions::new(64, 16)));
    connect((a, &ends.0.qp), (b, &ends.1.qp));
    ends
}

pub fn link(a: &mut Node, b: &mut Node) -> (End, End) {
    link_with(a, b, QpOptions::new(64, 16))
}

pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub fn bytes(memory: &Memory, offset: usize, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    memory.read(offset, &mut bytes).unwrap();
    bytes
}

/// Frames of the test's own, which it frees when dropped.
pub struct Owned {
    function: Function,
    pub frames: Frames,
}

impl Owned {
    pub fn new(function: &Function, count: usize) -> Self {
        Self {
            function: function.clone(),
            frames: function.allocate(count).unwrap(),
        }
    }

    pub fn part(&self, first: usize, count: usize) -> Frames {
        assert!(first + count <= self.frames.count);
        Frames {
            // SAFETY: the part lies within the run.
            cpu: unsafe { self.frames.cpu.add(first * PAGE_SIZE) },
            bus: self.frames.bus + (first * PAGE_SIZE) as u64,
            count,
        }
    }

    /// The index of the first frame whose bus address is a multiple of `pages` frames.
    pub fn first_aligned(&self, pages: usize) -> usize {
        let first = self.frames.bus as usize / PAGE_SIZE;
        first.next_multiple_of(pages) - first
    }

    /// Lends `runs`, which are parts of these frames.
    pub fn lend(self, runs: &[Frames]) -> Memory {
        let function = self.function.clone();
        // SAFETY: `self` keeps the frames, and only the `Memory` copies to and from them.
        unsafe { Memory::lend(&function, runs, self) }.unwrap()
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the frames came from `allocate`, and any borrower has dropped this value.
        unsafe { self.function.release(self.frames) }
    }
}

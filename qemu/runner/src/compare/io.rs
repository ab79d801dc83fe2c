//! Cases for an I/O queue. Each answer also says what became of the namespace's first blocks.

use anyhow::Result;
use initiator::{Carriage, Request};
use nvmf::wire::codes::{ALL_NAMESPACES, FABRICS, nvm};
use nvmf::wire::{Command, Keyed, Sgl, Status};
use zerocopy::IntoBytes;

use super::survey::{self, Answer, Host, Place, Queue, Survey, reply};
use super::{ABSENT_NAMESPACE, LARGE_BLOCK_NAMESPACE};
use crate::bench::{DRIVE_NAMESPACE, NAMESPACE_BYTES, RAM_NAMESPACE};

/// The blocks that are watched. Before each case, block N is full of the letter N after `a`.
const WATCHED: u8 = 8;
const OLD: u8 = b'a';
/// What cases write.
const NEW: u8 = b'W';

#[derive(Clone, Copy)]
struct Disk {
    name: &'static str,
    id: u32,
    block: usize,
    blocks: u64,
}

const RAM: Disk = Disk {
    name: "ram",
    id: RAM_NAMESPACE,
    block: 512,
    blocks: NAMESPACE_BYTES as u64 / 512,
};
const DISKS: [Disk; 3] = [
    RAM,
    Disk {
        name: "drive",
        id: DRIVE_NAMESPACE,
        ..RAM
    },
    Disk {
        name: "ram-4k",
        id: LARGE_BLOCK_NAMESPACE,
        block: 4096,
        blocks: 2048,
    },
];
const ON_BLOCKS: [(&str, u8); 5] = [
    ("read", nvm::READ),
    ("write", nvm::WRITE),
    ("compare", nvm::COMPARE),
    ("zero", nvm::WRITE_ZEROES),
    ("verify", nvm::VERIFY),
];

impl Disk {
    /// A command with the data that it needs.
    fn command(self, opcode: u8, first: u64, blocks: u32) -> Request {
        let (request, bytes) = (
            Request::on_blocks(opcode, self.id, first, blocks),
            blocks as usize * self.block,
        );
        match opcode {
            nvm::READ => request.receive(bytes),
            nvm::WRITE => request.send(vec![NEW; bytes]),
            nvm::COMPARE => request.send(vec![OLD + 1; bytes]),
            _ => request,
        }
    }

    /// A letter for each watched block in `data`: `0` if it is zero, and `?` if it is mixed.
    fn letters(self, data: &[u8]) -> String {
        let letter = |block: &[u8]| match block[0] {
            _ if block.iter().any(|&byte| byte != block[0]) => '?',
            0 => '0',
            byte if byte.is_ascii_alphabetic() => byte.into(),
            _ => '?',
        };
        data.chunks(self.block)
            .take(WATCHED.into())
            .map(letter)
            .collect()
    }

    /// Sends `requests` with one doorbell.
    fn watch(self, host: &Host, queue: &mut Queue, requests: &[Request]) -> Answer {
        let before =
            Vec::from_iter((OLD..OLD + WATCHED).flat_map(|letter| vec![letter; self.block]));
        queue.run(Request::write(self.id, 0, &before, self.block))?;
        let ids = requests.iter().map(|request| queue.post(request.clone()));
        let ids = ids.collect::<initiator::Result<Vec<_>>>()?;
        queue.ring();
        let replies = ids.iter().map(|_| reply(host, queue));
        let mut replies = replies.collect::<initiator::Result<Vec<_>>>()?;
        replies.sort_by_key(|reply| ids.iter().position(|&id| id == reply.id()));
        let mut words = Vec::from_iter(replies.iter().map(survey::status)).join(", ");
        if let ([reply], [request]) = (&replies[..], requests)
            && reply.status() == Status::SUCCESS
            && request.command.opcode == nvm::READ
            && request.command.qword::<10>() < WATCHED.into()
        {
            words += &format!(" read {}", self.letters(&reply.data));
        }
        let after = queue.run(self.command(nvm::READ, 0, WATCHED.into()))?.data;
        if after != before {
            words += &format!(" leaves {}", self.letters(&after));
        }
        Ok(words)
    }

    fn ask(self, survey: &mut Survey, case: &str, requests: &[Request]) -> Result<()> {
        survey.at(Place::Io, format!("{case}/{}", self.name), |host, queue| {
            self.watch(host, queue, requests)
        })
    }
}

pub(super) fn ask(survey: &mut Survey) -> Result<()> {
    survey.start_afresh();
    for opcode in (0..=u8::MAX).filter(|&opcode| opcode != FABRICS) {
        survey.send(
            Place::Io,
            format!("opcode/{opcode:#04x}"),
            Request::new(opcode).namespace(RAM.id),
        )?;
    }
    for disk in DISKS {
        ranges(survey, disk)?;
        lists(survey, disk)?;
        fused(survey, disk)?;
    }
    namespaces(survey)?;
    descriptors(survey)?;
    capsules(survey)?;
    reservations(survey)
}

fn ranges(survey: &mut Survey, disk: Disk) -> Result<()> {
    let (end, mebibyte) = (disk.blocks, (1 << 20) / disk.block as u32);
    for (verb, opcode) in ON_BLOCKS {
        let on = |first, blocks| disk.command(opcode, first, blocks);
        for (case, request) in [
            ("one", on(1, 1)),
            ("several", on(2, 5)),
            ("last", on(end - 1, 1)),
            ("1MiB", on(0, mebibyte)),
            ("over-1MiB", on(0, mebibyte + 1)),
            ("outside/next", on(end, 1)),
            ("outside/straddling", on(end - 1, 2)),
            ("outside/high", on(1 << 32, 1)),
            ("wrapping/bytes", on(1 << 63, 1)),
            ("wrapping/blocks", on(u64::MAX, 2)),
            ("bit/fua", on(1, 1).dword::<12>(1 << 30)),
            ("bit/limited-retry", on(1, 1).dword::<12>(1 << 31)),
            ("bit/protection", on(1, 1).dword::<12>(0xf << 26)),
            ("bit/deallocate", on(1, 1).dword::<12>(1 << 25)),
            ("bit/directive", on(1, 1).dword::<12>(1 << 20)),
        ] {
            disk.ask(survey, &format!("{verb}/{case}"), &[request])?;
        }
    }
    disk.ask(
        survey,
        "flush",
        &[Request::new(nvm::FLUSH).namespace(disk.id)],
    )
}

fn dataset(ranges: &[(u64, u32)]) -> Request {
    let entry = |&(first, blocks): &(u64, u32)| {
        (u128::from(first) << 64 | u128::from(blocks) << 32).to_le_bytes()
    };
    let request = Request::new(nvm::DATASET_MANAGEMENT).dword::<10>(ranges.len() as u32 - 1);
    request.send(Vec::from_iter(ranges.iter().flat_map(entry)))
}

fn lists(survey: &mut Survey, disk: Disk) -> Result<()> {
    let discard = |ranges: &[_]| dataset(ranges).dword::<11>(1 << 2);
    let copy = |from: u64, to| {
        let entry = [0, from, 1, 0].map(u64::to_le_bytes).concat();
        Request::on_blocks(nvm::COPY, disk.id, to, 1).send(entry)
    };
    // What a discarded block then holds is up to the drive, so these keep off the watched ones.
    for (case, request) in [
        ("discard/one", discard(&[(64, 8)])),
        ("discard/most", discard(&[(64, 8); 256])),
        ("discard/empty", discard(&[(64, 0)])),
        ("discard/outside/next", discard(&[(disk.blocks, 8)])),
        (
            "discard/outside/second",
            discard(&[(64, 8), (disk.blocks, 8)]),
        ),
        ("discard/list/padded", discard(&[(64, 8)]).send([0; 4096])),
        ("discard/list/short", discard(&[(64, 8)]).dword::<10>(1)),
        ("hint/read", dataset(&[(1, 1)]).dword::<11>(1)),
        ("hint/none", dataset(&[(1, 1)])),
        ("copy/good", copy(0, 4)),
        ("copy/from-outside", copy(disk.blocks, 4)),
        ("copy/to-outside", copy(0, disk.blocks)),
        ("copy/format", copy(0, 4).dword::<12>(1 << 8)),
    ] {
        disk.ask(survey, case, &[request.namespace(disk.id)])?;
    }
    Ok(())
}

fn fused(survey: &mut Survey, disk: Disk) -> Result<()> {
    let first = |opcode, at, blocks| {
        disk.command(opcode, at, blocks)
            .flags(Command::USES_SGL | 1)
    };
    let second = |opcode, at, blocks| {
        disk.command(opcode, at, blocks)
            .flags(Command::USES_SGL | 2)
    };
    let (compare, write) = (nvm::COMPARE, nvm::WRITE);
    for (case, requests) in [
        ("equal", vec![first(compare, 1, 1), second(write, 1, 1)]),
        ("unequal", vec![first(compare, 2, 1), second(write, 2, 1)]),
        ("apart", vec![first(compare, 1, 1), second(write, 2, 1)]),
        ("too-long", vec![first(compare, 1, 2), second(write, 1, 2)]),
        ("reversed", vec![first(write, 1, 1), second(compare, 1, 1)]),
        ("second-alone", vec![second(write, 1, 1)]),
        (
            "interrupted",
            vec![first(compare, 1, 1), disk.command(nvm::READ, 1, 1)],
        ),
    ] {
        disk.ask(survey, &format!("fused/{case}"), &requests)?;
    }
    Ok(())
}

fn namespaces(survey: &mut Survey) -> Result<()> {
    let others = [
        ("flush", Request::new(nvm::FLUSH)),
        ("discard", dataset(&[(64, 8)]).dword::<11>(4)),
        ("unknown", Request::new(0x80)),
    ];
    let commands = ON_BLOCKS.map(|(verb, opcode)| (verb, RAM.command(opcode, 1, 1)));
    for (verb, request) in commands.into_iter().chain(others) {
        for (name, id) in [
            ("zero", 0),
            ("absent", ABSENT_NAMESPACE),
            ("too-high", ALL_NAMESPACES - 1),
            ("all", ALL_NAMESPACES),
        ] {
            RAM.ask(
                survey,
                &format!("namespace/{verb}/{name}"),
                &[request.clone().namespace(id)],
            )?;
        }
    }
    Ok(())
}

fn descriptors(survey: &mut Survey) -> Result<()> {
    let mut ask = |case: String, request| RAM.ask(survey, &case, &[request]);
    for (verb, opcode) in &ON_BLOCKS[..2] {
        let good = || RAM.command(*opcode, 1, 2);
        for flags in [0x00, 0x43, 0x44, 0x80, 0xc0] {
            ask(format!("flags/{flags:#04x}/{verb}"), good().flags(flags))?;
        }
        for length in [0, 1, 512, 1023, 1025, 2048, 0xff_ffff] {
            ask(format!("sgl/length/{length}/{verb}"), good().claim(length))?;
        }
        ask(
            format!("sgl/plain-key/{verb}"),
            good().carried(Carriage::Keyed),
        )?;
        let stranger = Keyed {
            address: 0x1000,
            length: 1024,
            key: 0x7654_3210,
            invalidate: false,
        };
        ask(
            format!("sgl/bad-key/{verb}"),
            good().forge(Sgl::keyed(stranger)),
        )?;
        for kind in (0..0x10).flat_map(|high| [0, 1, 0xa, 0xf].map(|low| high << 4 | low)) {
            if ![0x01, 0x40, 0x4f].contains(&kind) {
                let sgl = Sgl {
                    address: 0.into(),
                    rest: (kind << 56 | 1024).into(),
                };
                ask(format!("sgl/type/{kind:#04x}/{verb}"), good().forge(sgl))?;
            }
        }
    }
    let flush = Request::new(nvm::FLUSH).namespace(RAM.id);
    ask("sgl/needless/flush".into(), flush.receive(512))?;
    ask(
        "sgl/needless/zero".into(),
        RAM.command(nvm::WRITE_ZEROES, 1, 1).receive(512),
    )
}

fn capsules(survey: &mut Survey) -> Result<()> {
    let write = |blocks, sent| {
        RAM.command(nvm::WRITE, 0, blocks)
            .send(vec![NEW; sent])
            .carried(Carriage::InCapsule)
    };
    for (case, request) in [
        ("one", write(1, 512)),
        ("full", write(8, 4096)),
        ("overfull", write(9, 4608)),
        ("padded", write(1, 1024).claim(512)),
        ("empty", write(1, 512).claim(0)),
        ("claims-more/sent", write(2, 512).claim(1024)),
        ("claims-more/room", write(9, 4096).claim(4608)),
        (
            "offset/aligned",
            write(1, 1024).forge(Sgl::in_capsule(512, 512)),
        ),
        ("offset/odd", write(1, 1024).forge(Sgl::in_capsule(1, 512))),
        (
            "offset/outside",
            write(1, 512).forge(Sgl::in_capsule(4096, 512)),
        ),
        (
            "offset/high",
            write(1, 512).forge(Sgl::in_capsule(1 << 32, 512)),
        ),
        (
            "read",
            RAM.command(nvm::READ, 1, 1).forge(Sgl::in_capsule(0, 512)),
        ),
    ] {
        // A target that takes bytes which were never sent then writes the same ones in each run.
        survey.start_afresh();
        RAM.ask(survey, &format!("capsule/{case}"), &[request])?;
    }
    for length in [1, 16, 63] {
        survey.at(Place::Io, format!("capsule/cut/{length}"), |host, queue| {
            queue.post_raw(&Command::new(nvm::FLUSH).as_bytes()[..length])?;
            queue.ring();
            reply(host, queue).map(|reply| survey::status(&reply))
        })?;
    }
    Ok(())
}

/// One host's way through a reservation, with a wrong step before each right one.
fn reservations(survey: &mut Survey) -> Result<()> {
    const KEY: u64 = 7;
    const WRITE_EXCLUSIVE: u32 = 1 << 8;
    let with_keys = |opcode, action, keys: &[u64]| {
        Request::new(opcode)
            .dword::<10>(action)
            .send(keys.as_bytes())
    };
    let register = |action, keys: [u64; 2]| with_keys(0x0d, action, &keys);
    let acquire = |action, key| with_keys(0x11, action, &[key, 0]);
    let release = |action, key| with_keys(0x15, action, &[key]);
    let report = |extended| {
        Request::new(0x0e)
            .dword::<10>(1023)
            .dword::<11>(extended)
            .receive(4096)
    };
    survey.start_afresh();
    for (case, request) in [
        ("acquire/unregistered", acquire(WRITE_EXCLUSIVE, KEY)),
        ("register/bad-action", register(7, [0, KEY])),
        ("register/good", register(0, [0, KEY])),
        ("register/other-key", register(0, [0, KEY + 1])),
        ("acquire/bad-type", acquire(0, KEY)),
        ("acquire/wrong-key", acquire(WRITE_EXCLUSIVE, KEY + 1)),
        ("acquire/good", acquire(WRITE_EXCLUSIVE, KEY)),
        ("report/plain", report(0)),
        ("report/extended", report(1)),
        ("release/wrong-type", release(2 << 8, KEY)),
        ("release/good", release(WRITE_EXCLUSIVE, KEY)),
        ("unregister/wrong-key", register(1, [KEY + 1, 0])),
        ("unregister/good", register(1, [KEY, 0])),
    ] {
        RAM.ask(
            survey,
            &format!("reservation/{case}"),
            &[request.namespace(RAM.id)],
        )?;
    }
    Ok(())
}

//! A kernel that uses `erdma` without `boot`.
//!
//! `machine.rs` is all that the driver asks of a kernel. `runtime.rs` stands for the kernel that
//! you already have. It has no network, so it joins two of its own QPs and writes between them.
#![no_std]
#![no_main]

extern crate alloc;

mod machine;
mod runtime;

use core::net::{Ipv4Addr, SocketAddrV4};

use erdma::{
    Access, CqOptions, Device, DeviceOptions, Error, Memory, PAGE_SIZE, Path, Qp, QpOptions,
    Request, Result,
};
use machine::Board;

const MESSAGE: &[u8; 19] = b"across a page's end";
const SOURCE: usize = PAGE_SIZE - 7;
const SINK: usize = 6 * PAGE_SIZE - 11;

fn main() -> Result<()> {
    let board = Board::find().ok_or(Error::Invalid("there is no erdma adapter"))?;
    let mut device = Device::open(board, DeviceOptions::default())?;
    let pd = device.create_pd()?;
    let mut cq = device.wait(device.create_cq(CqOptions::new(4096)))?;
    let mut create_qp = || device.wait(device.create_qp(&pd, cq.handle(), QpOptions::new(1024, 4)));
    let (mut writer, other) = (create_qp()?, create_qp()?);
    device.wait(writer.handle().connect(&path(&writer, &other)))?;
    device.wait(other.handle().connect(&path(&other, &writer)))?;

    let mut memory = Memory::allocate(&board, 8 * PAGE_SIZE)?;
    let region = device.wait(device.register(&pd, &memory, .., Access::READ_SINK))?;
    memory.write(SOURCE, MESSAGE)?;
    let source = region.sge(SOURCE..SOURCE + MESSAGE.len())?;
    writer.post(Request::write(&source, region.remote().offset(SINK as u64)).signalled())?;
    writer.ring();
    let completion = loop {
        if let Some(completion) = cq.poll() {
            break completion;
        }
    };
    writer.complete(&completion)?;
    completion.status().map_err(Error::Work)?;
    assert_eq!(memory.read_value(SINK), Ok(*MESSAGE));

    let page = memory.pages()[0];
    runtime::print(format_args!(
        "wrote from {:p}, bus address {:#x}",
        page.cpu, page.bus
    ));
    device.close()
}

/// A made-up connection, which is enough for the model. Across a real network, `erdma::cm`
/// makes the path from a TCP connection.
fn path(from: &Qp<Board>, to: &Qp<Board>) -> Path {
    let end = |qp: &Qp<Board>| SocketAddrV4::new(Ipv4Addr::LOCALHOST, qp.number() as u16);
    Path::new(end(from), end(to), to.handle().cookie())
}

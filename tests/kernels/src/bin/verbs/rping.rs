//! Both ends of rdma-core's `rping`.
//!
//! The client names a buffer of text, which the server reads. It then names an empty one, into
//! which the server writes the text back. The server answers each with a message to go on.

use alloc::format;
use alloc::vec::Vec;

use boot::log::info;
use erdma::{Access, Request, Result};
use test_kernels::{Channel, Place};
use zerocopy::FromZeros;

// `linux-peer.sh` gives `rping` the same numbers.
const PINGS: usize = 20;
const SIZE: usize = 10_000;

pub fn client(mut channel: Channel) -> Result<()> {
    let node = &mut channel.station.node;
    let (mut text, source) = node.create_buffer(SIZE, Access::REMOTE_READ)?;
    let (echo, sink) = node.create_buffer(SIZE, Access::READ_SINK)?;
    for ping in 0..PINGS {
        text.write(0, &text_of(ping))?;
        for region in [&source, &sink] {
            channel.tell(&Place::new(region.remote(), SIZE))?;
            channel.hear::<Place>()?;
        }
        assert!(echo.read_value::<[u8; SIZE]>(0)? == *text_of(ping));
    }
    channel.close();
    info!("rping client: {PINGS} pings came back");
    Ok(())
}

pub fn server(mut channel: Channel) -> Result<()> {
    let (text, buffer) = (channel.station.node).create_buffer(SIZE, Access::READ_SINK)?;
    for ping in 0..PINGS {
        let source: Place = channel.hear()?;
        channel.run(Request::read(buffer.sge(..source.size())?, source.start()))?;
        assert!(text.read_value::<[u8; SIZE]>(0)? == *text_of(ping));
        channel.tell(&Place::new_zeroed())?;

        let sink: Place = channel.hear()?;
        channel.run(Request::write(&buffer.sge(..sink.size())?, sink.start()))?;
        channel.tell(&Place::new_zeroed())?;
    }
    info!("rping server: {PINGS} pings answered");
    channel.await_close()
}

/// What `rping` sends: a label, letters that start one later each time, and a zero.
fn text_of(ping: usize) -> Vec<u8> {
    let label = format!("rdma-ping-{ping}: ");
    let letters = (b'A'..=b'z').cycle().skip(ping);
    label
        .bytes()
        .chain(letters)
        .take(SIZE - 1)
        .chain([0])
        .collect()
}

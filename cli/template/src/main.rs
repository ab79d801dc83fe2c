//! Exchanges a greeting with a second copy of itself.
#![no_std]
#![no_main]

#[cfg(test)]
mod tests;

use core::{net::Ipv4Addr, net::SocketAddrV4, time::Duration};
use erdma::{Access, Error, Payload, Request, cm::Endpoint};

const PORT: u16 = 7471;
const PATIENCE: Duration = Duration::from_secs(20);

boot::entry!(main);

fn main(mut system: boot::System) -> erdma::Result<()> {
    let ip = |name| system.argument(name)?.split('/').next()?.parse().ok();
    let own: Ipv4Addr = ip("address").ok_or(Error::Invalid("give address="))?;
    let peer = ip("peer").ok_or(Error::Invalid("give peer="))?;
    let pair = boot::erdma::find(&mut system.pci).pairs.pop();
    let pair = pair.ok_or(Error::Invalid("there is no erdma adapter"))?;

    let mut node = Endpoint::open(pair.adapter.into_machine(), pair.card, own, 24)?;
    let (mut qp, mut cq) = node.create_queues(4)?;
    let (inbox, region) = node.create_buffer(4096, Access::LOCAL_WRITE)?;
    qp.post_receive(region.sge(..)?, 0)?;
    qp.ring();
    if own < peer {
        node.accept(&qp, PORT, &[], PATIENCE)?;
    } else {
        node.connect_within(&qp, SocketAddrV4::new(peer, PORT), &[], PATIENCE)?;
    }
    qp.post(Request::send(Payload::Inline(b"hello")).signalled())?;
    qp.ring();
    node.complete(&mut qp, &mut cq, PATIENCE)?; // Our send and their message,
    node.complete(&mut qp, &mut cq, PATIENCE)?; // in either order.
    let greeting: [u8; 5] = inbox.read_value(0)?;
    boot::log::info!("{peer} says {}", greeting.escape_ascii());
    Ok(())
}

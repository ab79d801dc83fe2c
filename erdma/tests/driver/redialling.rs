//! Connecting to a peer that may not be there yet, in each of the three ways.

use crate::network::*;
use crate::rig::*;
use erdma::cm::{Compatibility, Endpoint, Event};
use erdma::smoltcp::{phy, time::Instant};
use erdma::{Error, QpState};
use erdma_model::{Function, Port};
use std::time::Duration;

const SECOND: Duration = Duration::from_secs(1);

/// A client's card, which gives the server a turn whenever the client looks for a frame.
struct Turns {
    card: Port,
    server: Box<dyn FnMut()>,
}

impl phy::Device for Turns {
    type RxToken<'a> = <Port as phy::Device>::RxToken<'a>;
    type TxToken<'a> = <Port as phy::Device>::TxToken<'a>;

    fn receive(&mut self, now: Instant) -> Option<(Self::RxToken<'_>, Self::TxToken<'_>)> {
        (self.server)();
        self.card.receive(now)
    }

    fn transmit(&mut self, now: Instant) -> Option<Self::TxToken<'_>> {
        self.card.transmit(now)
    }

    fn capabilities(&self) -> phy::DeviceCapabilities {
        self.card.capabilities()
    }
}

/// Connects for `timeout` to a server that does `turn`, with the time so far and an idle QP.
/// Checks the outcome and the whole seconds that it took, and then goes on with `after`.
fn check(
    timeout: Duration,
    turn: fn(&mut Host, Duration, &End),
    (outcome, seconds): (Result<(), Error>, u64),
    after: fn(&mut Endpoint<Function, Turns>, &End),
) {
    let ways = [
        (Strict::new(), false),
        (Strict::new(), true),
        (Strict::roce(), false),
    ];
    for (fabric, is_compatible) in ways {
        let mut server = host(&fabric, 1);
        let card = Turns {
            card: fabric.0.port(mac(2)),
            server: Box::new(|| {}),
        };
        let mut client = Endpoint::open(fabric.function(2), card, *address(2, 0).ip(), 24).unwrap();
        if is_compatible {
            server.manager.enable_compatibility(Compatibility::Accept);
            (client.manager).enable_compatibility(Compatibility::AcceptAndConnect);
        }
        let (served, (qp, cq)) = (new_end(&mut server), client.create_queues(1).unwrap());
        let (clock, started) = (fabric.0.clone(), fabric.0.time());
        client.card.server = Box::new(move || turn(&mut server, clock.time() - started, &served));
        let connected = client.connect_within(&qp, address(1, PORT), &[], timeout);
        assert_eq!(connected.map(drop), outcome);
        assert_eq!((fabric.0.time() - started).as_secs(), seconds);
        after(&mut client, &End { qp, cq });
    }
}

/// Listens, and gives a request's id.
fn serve(server: &mut Host) -> Option<erdma::cm::ConnectionId> {
    server.manager.listen(PORT).unwrap();
    server.step();
    let event = server.manager.next_event();
    event
        .filter(|it| matches!(it, Event::Request { .. }))
        .map(|it| it.id())
}

#[test]
fn a_server_that_starts_late_is_reached() {
    let turn = |server: &mut Host, time: Duration, end: &End| match time.as_secs() {
        // The first attempt times out, and later ones are refused.
        ..11 => _ = phy::Device::receive(&mut server.card, Instant::ZERO),
        11..15 => server.step(),
        _ => {
            if let Some(id) = serve(server) {
                server.manager.accept(id, end.qp.handle(), &[]).unwrap();
            }
        }
    };
    check(20 * SECOND, turn, (Ok(()), 15), |_, end| {
        assert_eq!(end.qp.handle().state(), QpState::ReadyToSend);
    });
}

#[test]
fn a_peer_that_does_not_listen_is_told_from_one_that_is_silent_or_hangs_up() {
    let deaf = |server: &mut Host, _, _: &End| server.step();
    check(
        2 * SECOND,
        deaf,
        (Err(Error::NoListener), 2),
        |client, end| {
            let plain = client.connect(&end.qp, address(1, PORT), &[]);
            assert_eq!(plain, Err(Error::ConnectionClosed));
        },
    );

    let silence = Err(Error::Timeout("the peer to answer"));
    check(
        2 * SECOND,
        |_, _, _| {},
        (silence, 2),
        |client, end| {
            // The attempt that was cut short has let go of the QP.
            (client
                .manager
                .connect(end.qp.handle(), address(1, PORT), &[]))
            .unwrap();
        },
    );

    let rude = |server: &mut Host, _, _: &End| {
        if let Some(id) = serve(server) {
            server.manager.disconnect(id);
        }
    };
    check(
        2 * SECOND,
        rude,
        (Err(Error::ConnectionClosed), 0),
        |_, _| {},
    );
}

//! Hosts that speak NVMe/TCP byte by byte, badly, or not at all.

use nvmf::tcp::pdu::{Initialisation, Transfer, kind};
use nvmf::tcp::{Digest, Settings};
use nvmf::wire::{Command, Sgl};
use zerocopy::IntoBytes;

use crate::harness::*;

const DIGESTS: Settings = Settings {
    header_digest: true,
    data_digest: true,
    alignment: 0,
};
/// A response or an R2T, with its digest.
const SHORT_PDU: usize = 28;
const TRANSIENT_TRANSPORT_ERROR: u16 = 0x022;

fn request() -> Vec<u8> {
    request_with(3)
}

/// An ICReq with these flags for digests.
pub fn request_with(digests: u8) -> Vec<u8> {
    let fields = Initialisation {
        version: 0.into(),
        alignment: 0,
        digests,
        limit: 0.into(),
    };
    Settings::initialisation(kind::IC_REQUEST, fields).to_vec()
}

fn pdu(kind: u8, fields: &[u8], data: &[u8]) -> Vec<u8> {
    let digest = &Digest::of(data)[..data.len().min(4)];
    [&DIGESTS.header(kind, 0, fields, data.len()), data, digest].concat()
}

fn capsule(command: Command, sgl: Sgl, data: &[u8]) -> Vec<u8> {
    pdu(kind::COMMAND, Command { sgl, ..command }.as_bytes(), data)
}

fn damaged(mut pdu: Vec<u8>) -> Vec<u8> {
    *pdu.last_mut().unwrap() ^= 1;
    pdu
}

/// Sends a PDU, and gives the response or R2T that follows.
fn trade(stream: &TcpStream, pdu: &[u8]) -> Vec<u8> {
    assert!(stream.send(pdu));
    stream.receive_until(|bytes| bytes.len() >= SHORT_PDU)
}

fn status(response: &[u8]) -> u16 {
    assert_eq!(response[0], kind::RESPONSE);
    response.number(22, 2) as u16 >> 1
}

/// The ICReq and the Connect of `controller`'s queue 2.
fn joining(controller: &Controller) -> Vec<u8> {
    let connect = controller.options.connect_command(2, 4, controller.id);
    let mut data = [0; 1024];
    data[16..18].copy_from_slice(&controller.id.to_le_bytes());
    data[256..][..SUBSYSTEM.len()].copy_from_slice(SUBSYSTEM.as_bytes());
    data[512..][..controller.options.host.len()]
        .copy_from_slice(controller.options.host.as_bytes());
    [
        request(),
        capsule(connect.command, Sgl::in_capsule(0, 1024), &data),
    ]
    .concat()
}

/// A well-behaved controller, whose queue 2 is left for the test.
fn start(more: &str) -> (Lab, Controller) {
    start_in(256 << 20, more)
}

fn start_in(memory: usize, more: &str) -> (Lab, Controller) {
    let setup = Setup::standard(2, &format!("{BOTH_PORTS}{more}"));
    let lab = Setup { memory, ..setup }.start();
    let mut options = lab.options_over_tcp(DIGESTS);
    options.io_queues = 2;
    let mut controller = lab.connect_with(options);
    controller.io.pop();
    lab.pass(seconds(1));
    (lab, controller)
}

fn join<'a>(client: &TcpClient<'a>, controller: &Controller) -> TcpStream<'a> {
    let stream = client.connect(TCP_TARGET.port()).unwrap();
    assert!(stream.send(&joining(controller)));
    let answers = stream.receive_until(|bytes| bytes.len() >= 128 + SHORT_PDU);
    assert_eq!(status(&answers[128..]), SUCCESS);
    stream
}

/// Without in-capsule data, a capsule has room only for a Fabrics command's.
const NO_BUDGET: &str = "[pool]\nin_capsule = 0\n";

#[test]
fn pdus_may_be_cut_and_joined_anywhere() {
    let (lab, mut controller) = start(NO_BUDGET);
    let client = TcpClient::new(&lab, 7);
    for (seed, size) in [(1, 1), (2, 7), (3, 131), (4, 4000)] {
        let stream = client.connect(TCP_TARGET.port()).unwrap();
        let send = |bytes: &[u8]| {
            for piece in bytes.chunks(size) {
                assert!(stream.send(piece));
                lab.turns(2);
            }
        };
        send(&joining(&controller));
        stream.receive_until(|bytes| bytes.len() >= 128 + SHORT_PDU);
        let data = RAM.pattern(seed, 2);
        let write = |block| RAM.write(block, &data[..512]).command;
        let mut flush = RAM.flush().command;
        flush.id = 1.into();
        let first = capsule(write(0), Sgl::in_capsule(0, 512), &data[..512]);
        send(&[first, capsule(flush, Sgl::streamed(0), &[])].concat());
        let answers = stream.receive_until(|bytes| bytes.len() >= 2 * SHORT_PDU);
        assert!(answers.chunks(SHORT_PDU).all(|it| status(it) == SUCCESS));

        let asked = trade(&stream, &capsule(write(1), Sgl::streamed(512), &[]));
        assert_eq!(
            (asked[0], asked.number(12, 4), asked.number(16, 4)),
            (9, 0, 512)
        );
        let piece = |offset: u32, length: u32| {
            let fields = Transfer::new(0, asked.number(10, 2) as u16, offset, length);
            let bytes = &data[512 + offset as usize..][..length as usize];
            pdu(kind::H2C_DATA, fields.as_bytes(), bytes)
        };
        send(&[piece(0, 100), piece(100, 412)].concat());
        assert_eq!(status(&trade(&stream, &[])), SUCCESS);
        assert_same(&controller.io[0].data(RAM.read(0, 2)), &data);
        stream.abort();
        lab.pass(seconds(1));
    }
}

#[test]
fn damaged_data_fails_its_command_and_reaches_no_block() {
    let (lab, mut controller) = start(NO_BUDGET);
    let client = TcpClient::new(&lab, 7);
    let stream = join(&client, &controller);
    for namespace in [RAM, BASIC] {
        let write = namespace.write(0, &[1; 512]).command;
        let in_capsule = capsule(write, Sgl::in_capsule(0, 512), &[1; 512]);
        let response = trade(&stream, &damaged(in_capsule));
        assert_eq!(status(&response), TRANSIENT_TRANSPORT_ERROR);

        let tag = trade(&stream, &capsule(write, Sgl::streamed(512), &[])).number(10, 2);
        let half = |offset| {
            let fields = Transfer::new(0, tag as u16, offset, 256);
            pdu(kind::H2C_DATA, fields.as_bytes(), &[1; 256])
        };
        let response = trade(&stream, &[damaged(half(0)), half(256)].concat());
        assert_eq!(status(&response), TRANSIENT_TRANSPORT_ERROR);
        assert!(controller.io[0].data(namespace.read(0, 1)).is_zero());
    }
}

#[test]
fn a_bad_pdu_ends_that_connection_with_a_termination_request() {
    let (lab, mut controller) = start(NO_BUDGET);
    let (client, before) = (TcpClient::new(&lab, 7), lab.holdings().1);
    let waiting = capsule(RAM.write(0, &[1; 512]).command, Sgl::streamed(512), &[]);
    let unasked = pdu(
        kind::H2C_DATA,
        Transfer::new(0, 0, 0, 4).as_bytes(),
        &[1; 4],
    );
    for (bytes, error) in [
        (vec![0xff; 64], 1),
        (unasked, 1),
        (request(), 2),
        (waiting.repeat(5), 2),
        (damaged(waiting.clone()), 3),
    ] {
        let stream = join(&client, &controller);
        assert!(stream.send(&bytes));
        let heard = stream.receive_to_end();
        let start = heard
            .chunks(SHORT_PDU)
            .take_while(|it| it[0] == kind::R2T)
            .count();
        let last = &heard[start * SHORT_PDU..];
        assert_eq!((last[0], last.number(4, 4)), (3, last.len() as u64));
        assert_eq!(last.number(8, 2), error);
        controller.io[0].ok(RAM.flush());
    }
    assert!(console().contains("dropped a connection from 192.0.2.7"));
    lab.pass(seconds(3));
    assert_eq!(lab.holdings().1, before);
    assert!(controller.io[0].data(RAM.read(0, 1)).is_zero());
}

#[test]
fn a_long_write_that_trickles_in_gets_few_acknowledgements() {
    const SEGMENTS: usize = (1 << 20) / 1460;
    let (lab, controller) = start(NO_BUDGET);
    let client = TcpClient::new(&lab, 7);
    let stream = join(&client, &controller);
    lab.trickle();
    let data = RAM_4K.pattern(1, 256);
    let write = capsule(RAM_4K.write(0, &data).command, Sgl::streamed(1 << 20), &[]);
    let asked = trade(&stream, &write);
    let before = client.turns_with_frames();
    let response = trade(&stream, &pdu(kind::H2C_DATA, &asked[8..24], &data));
    assert_eq!(status(&response), SUCCESS);
    let answers = client.turns_with_frames() - before;
    assert!((SEGMENTS / 9..SEGMENTS / 3).contains(&answers), "{answers}");
}

#[test]
fn a_host_that_withholds_its_data_loses_its_buffers_only_to_one_that_has_less() {
    let (lab, controller) = start("[pool]\nin_capsule = 0\nmax = '1MiB'\n");
    let client = TcpClient::new(&lab, 7);
    let stream = join(&client, &controller);
    let write = RAM_4K.write(0, &RAM_4K.pattern(1, 128));
    trade(
        &stream,
        &capsule(write.command, Sgl::streamed(512 << 10), &[]),
    );
    let mut options = lab.options();
    options.host = "nqn.2026-12.example.host:other".into();
    for (blocks, is_dropped) in [(256, false), (64, true)] {
        let mut other = lab.connect_with(options.clone());
        lab.full_drive().stall();
        let reads = other
            .io
            .iter_mut()
            .map(|queue| [(); 2].map(|()| queue.submit(FULL.read(0, blocks)).unwrap()));
        let reads = Vec::from_iter(reads);
        lab.pass(seconds(3));
        assert_eq!(
            console().contains("while others lacked buffers"),
            is_dropped
        );
        lab.full_drive().resume();
        for (queue, ids) in other.io.iter_mut().zip(reads) {
            ids.into_iter()
                .for_each(|id| _ = queue.wait(id).unwrap().ok().unwrap());
        }
    }
    stream.receive_to_end();
}

#[test]
fn connections_that_never_send_a_command_are_limited_and_time_out() {
    let (lab, mut controller) = start_in(512 << 20, NO_BUDGET);
    let (client, before) = (TcpClient::new(&lab, 7), lab.holdings().1);
    let streams = Vec::from_iter((0..512).map(|_| client.dial(TCP_TARGET.port())));
    lab.until(|| streams.iter().all(|it| it.is_established()));
    assert!(client.connect(TCP_TARGET.port()).is_none());
    let other = TcpClient::new(&lab, 8);
    join(&other, &controller).abort();
    assert!(streams[0].send(&request()));
    lab.pass(seconds(11));
    assert!(!streams[0].has_ended() && streams[1..].iter().all(TcpStream::has_ended));
    drop(client.connect(TCP_TARGET.port()).unwrap());
    lab.pass(seconds(60));
    assert!(streams[0].has_ended());
    assert_eq!(lab.holdings().1, before);
    controller.io[0].ok(RAM.flush());
}

#[test]
fn one_address_cannot_take_all_the_sockets_of_a_small_machine() {
    let command = [request(), capsule(RAM.flush().command, Sgl::none(), &[])].concat();
    for sent in [Vec::new(), command] {
        let (lab, controller) = start_in(64 << 20, NO_BUDGET);
        let client = TcpClient::new(&lab, 7);
        let dialled = (0..400).map_while(|_| client.connect(TCP_TARGET.port()));
        let streams = Vec::from_iter(dialled.inspect(|it| assert!(it.send(&sent))));
        lab.pass(seconds(3));
        // A connection that has a queue gives way to a newer one.
        assert!(streams.len() < 400 && streams[0].is_established() == sent.is_empty());
        join(&TcpClient::new(&lab, 8), &controller);
    }
}

#[test]
fn a_host_that_lost_power_dials_from_the_same_port() {
    let (lab, controller) = start(NO_BUDGET);
    let before = lab.holdings().1;
    let lost = TcpClient::new(&lab, 7);
    let _forgotten = join(&lost, &controller);
    lost.set_link(false);
    let stream = TcpClient::new(&lab, 7).dial(TCP_TARGET.port());
    lab.pass(seconds(10));
    assert!(stream.send(&joining(&controller)));
    let answers = stream.receive_until(|bytes| bytes.len() >= 128 + SHORT_PDU);
    assert_eq!(status(&answers[128..]), SUCCESS);
    stream.abort();
    lab.pass(seconds(3));
    assert_eq!(lab.holdings().1, before);
}

#[test]
fn mangled_conversations_cost_only_their_own_connection() {
    let (lab, mut controller) = start(NO_BUDGET);
    let (client, before) = (TcpClient::new(&lab, 7), lab.holdings().1);
    let kept = FULL.pattern(1, 1);
    controller.io[0].ok(FULL.write(0, &kept));
    // Without digests, so that the damage gets past them.
    let plain = |kind, fields: &[u8], data: &[u8]| {
        [
            &Settings::default().header(kind, 0, fields, data.len()),
            data,
        ]
        .concat()
    };
    let command = |request: Request, sgl, data: &[u8]| {
        plain(
            kind::COMMAND,
            Command {
                sgl,
                ..request.command
            }
            .as_bytes(),
            data,
        )
    };
    let mut opening = joining(&controller);
    let connect = opening.split_off(128);
    opening[11] = 0;
    opening.extend(plain(
        kind::COMMAND,
        &connect[8..72],
        &connect[76..][..1024],
    ));
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let stream = client.connect(TCP_TARGET.port()).unwrap();
        let answers = |stream: &TcpStream| stream.receive_until(|bytes| bytes.len() >= 128 + 24);
        assert!(stream.send(&opening));
        assert_eq!(status(&answers(&stream)[128..]), SUCCESS, "seed {seed}");
        let data = RAM.pattern(seed, 1);
        let mut talk = vec![
            command(RAM.read(0, 256), Sgl::streamed(256 * 512), &[]),
            command(RAM.write(0, &data), Sgl::streamed(512), &[]),
            command(RAM.write(1, &data), Sgl::in_capsule(0, 512), &data),
        ];
        let transfer = Transfer {
            command_id: 0.into(),
            tag: rng.u16(..4).into(),
            offset: 0.into(),
            length: 512.into(),
            reserved: 0.into(),
        };
        rng.shuffle(&mut talk);
        talk.push(plain(kind::H2C_DATA, transfer.as_bytes(), &data));
        for mut pdu in talk {
            // All but the namespace's id, which would let it write where the other host looks.
            let place = [rng.usize(..12), rng.usize(16..72)][rng.usize(..2)];
            pdu[place] ^= rng.u8(..) * u8::from(rng.bool());
            stream.send(&pdu);
            lab.turns(rng.usize(..20));
        }
        stream.abort();
        lab.turns(100);
        assert_same(&controller.io[0].data(FULL.read(0, 1)), &kept);
    }
    lab.pass(seconds(3));
    assert_eq!(lab.holdings().1, before);
}

#[test]
fn a_dead_host_without_a_keep_alive_timer_does_not_hold_up_its_successor() {
    let (lab, controller) = start(NO_BUDGET);
    let client = TcpClient::new(&lab, 7);
    let stream = join(&client, &controller);
    let write = FULL.write(0, &FULL.pattern(1, 1));
    trade(&stream, &capsule(write.command, Sgl::streamed(4096), &[]));
    lab.turns(100);
    client.set_link(false);
    let mut successor = controller.options.clone();
    successor.io_queues = 1;
    lab.connect_with(successor).io[0].ok(write);
    assert!(lab.fabric.time() < seconds(2), "the old write held it up");
}

#[test]
fn a_byte_just_past_the_receive_buffer_is_turned_away() {
    let (lab, mut controller) = start(NO_BUDGET);
    let client = TcpClient::new(&lab, 7);
    for buffer in [64 << 10, 96 << 10, 128 << 10] {
        client.send_far_ahead(TCP_TARGET.port(), buffer);
        controller.io[0].ok(RAM.flush());
    }
}

#[test]
fn a_write_whose_capsule_ends_late_spares_a_newer_one_and_can_be_aborted() {
    for (namespace, is_aborted) in [(RAM, false), (BASIC, false), (BASIC, true)] {
        let (lab, mut controller) = start("");
        let client = TcpClient::new(&lab, 7);
        let stream = join(&client, &controller);
        let (write, old) = (namespace.write(0, &[0; 4096]), [1; 4096]);
        let pdu = capsule(write.command, Sgl::in_capsule(0, 4096), &old);
        let (head, tail) = pdu.split_at(1000);
        assert!(stream.send(head));
        lab.turns(100);
        if is_aborted {
            let id = u32::from(write.command.id.get());
            controller
                .admin
                .ok(Request::new(0x08).dword::<10>(id << 16 | 2));
        }
        controller.io[0].ok(namespace.write(0, &[2; 2048]));
        assert_eq!(status(&trade(&stream, tail)) == SUCCESS, !is_aborted);
        let expected = [[2; 2048], [u8::from(!is_aborted); 2048]].concat();
        assert_same(&controller.io[0].data(namespace.read(0, 8)), &expected);
    }
}

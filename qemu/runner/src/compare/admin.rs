//! Cases for admin queues, of an I/O controller and of a discovery controller.

use anyhow::Result;
use initiator::Request;
use nvmf::wire::codes::{
    ALL_NAMESPACES, FABRICS, admin, fabrics, feature, identify, log, property,
};

use super::ABSENT_NAMESPACE;
use super::survey::{self, Place, Survey, ask_result, execute};
use crate::bench::RAM_NAMESPACE;

const PLACES: [Place; 2] = [Place::Admin, Place::Discovery];
const NAMESPACES: [(&str, u32); 5] = [
    ("zero", 0),
    ("active", RAM_NAMESPACE),
    ("absent", ABSENT_NAMESPACE),
    ("too-high", ALL_NAMESPACES - 1),
    ("all", ALL_NAMESPACES),
];
/// Logs, and their sizes.
const LOGS: [(u8, usize); 6] = [
    (log::ERRORS, 64),
    (log::SMART, 512),
    (log::FIRMWARE_SLOTS, 512),
    (log::CHANGED_NAMESPACES, 4096),
    (log::EFFECTS, 4096),
    (log::DISCOVERY, 1024),
];
const SAVE: u32 = 1 << 31;

pub(super) fn ask(survey: &mut Survey) -> Result<()> {
    for place in PLACES {
        for part in [opcodes, identifies, logs, features, events] {
            survey.start_afresh();
            part(survey, place)?;
        }
    }
    fabrics_types(survey, Place::Io)
}

fn fabrics_types(survey: &mut Survey, place: Place) -> Result<()> {
    for kind in (0..0x10)
        .chain([0x7f, 0xc0, 0xff])
        .filter(|&kind| kind != fabrics::CONNECT)
    {
        survey.send(
            place,
            format!("fabrics/{kind:#04x}"),
            Request::fabrics(kind),
        )?;
    }
    // Authentication, where none is set up.
    let message = |kind| {
        Request::fabrics(kind)
            .dword::<10>(0xe901_0100)
            .dword::<11>(72)
    };
    survey.send(place, "auth/send", message(0x05).send([0; 72]))?;
    survey.send(place, "auth/receive", message(0x06).receive(72))
}

fn opcodes(survey: &mut Survey, place: Place) -> Result<()> {
    for opcode in (0..=u8::MAX).filter(|opcode| ![FABRICS, admin::ASYNC_EVENT].contains(opcode)) {
        survey.send(place, format!("opcode/{opcode:#04x}"), Request::new(opcode))?;
    }
    let keep_alive = || Request::new(admin::KEEP_ALIVE);
    for flags in [0x00, 0x41, 0x42, 0x43, 0x44, 0x80, 0xc0] {
        survey.send(
            place,
            format!("flags/{flags:#04x}"),
            keep_alive().flags(flags),
        )?;
    }
    for (name, request) in [
        ("keep-alive", keep_alive()),
        ("abort", Request::new(admin::ABORT)),
        ("get-feature", Request::get_feature(feature::ASYNC_EVENTS)),
        ("get-property", Request::get_property(property::STATUS)),
    ] {
        survey.send(place, format!("needless-data/{name}"), request.receive(512))?;
    }
    survey.at(place, "abort/unknown", |host, queue| {
        ask_result(
            host,
            queue,
            Request::new(admin::ABORT).dword::<10>(0x1234 << 16),
        )
    })?;
    fabrics_types(survey, place)
}

fn identifies(survey: &mut Survey, place: Place) -> Result<()> {
    for cns in (0..0x22).chain([0x80, 0xff]) {
        let is_common = cns <= 8 && matches!(place, Place::Admin);
        for (name, id) in &NAMESPACES[..if is_common { NAMESPACES.len() } else { 1 }] {
            survey.send(
                place,
                format!("identify/{cns:#04x}/{name}"),
                Request::identify(cns, *id),
            )?;
        }
    }
    for cns in [
        identify::COMMAND_SET_NAMESPACE,
        identify::COMMAND_SET_CONTROLLER,
    ] {
        for set in [1, 2, 0xff] {
            let request = Request::identify(cns, RAM_NAMESPACE).dword::<11>(set << 24);
            survey.send(place, format!("identify/{cns:#04x}/set-{set}"), request)?;
        }
    }
    for length in [4, 4092, 4100, 8192] {
        let request = Request::identify(identify::CONTROLLER, 0).receive(length);
        survey.send(place, format!("identify/room/{length}"), request)?;
    }
    Ok(())
}

fn logs(survey: &mut Survey, place: Place) -> Result<()> {
    let of_all = |id, offset, length| Request::log(id, offset, length).namespace(ALL_NAMESPACES);
    for id in 0..=u8::MAX {
        let size = LOGS.iter().find(|log| log.0 == id).map_or(512, |log| log.1);
        survey.send(place, format!("log/{id:#04x}/whole"), of_all(id, 0, size))?;
    }
    let is_own =
        |&(id, _): &(u8, usize)| (id == log::DISCOVERY) == matches!(place, Place::Discovery);
    for (id, size) in LOGS.into_iter().filter(is_own) {
        for (case, request) in [
            ("part/start", of_all(id, 0, 20)),
            ("part/middle", of_all(id, 8, 16)),
            ("part/and-more", of_all(id, 0, 16 << 10)),
            ("offset/unaligned", of_all(id, 2, size)),
            ("offset/past-the-end", of_all(id, 1 << 20, size)),
            ("room/short", of_all(id, 0, size).receive(size - 4)),
            ("room/long", of_all(id, 0, size).receive(size + 4)),
            ("retain", of_all(id, 0, size).dword::<10>(1 << 15)),
        ] {
            survey.send(place, format!("log/{id:#04x}/{case}"), request)?;
        }
        for (name, namespace) in &NAMESPACES[..4] {
            let request = Request::log(id, 0, size).namespace(*namespace);
            survey.send(place, format!("log/{id:#04x}/namespace/{name}"), request)?;
        }
    }
    Ok(())
}

fn features(survey: &mut Survey, place: Place) -> Result<()> {
    let ids = (0..0x20).chain(0x7d..0x86).chain([0xc0, 0xff]);
    for id in ids {
        let of_namespace =
            |request: Request| request.namespace(if id > 0x81 { RAM_NAMESPACE } else { 0 });
        survey.at(place, format!("feature/{id:#04x}/get"), |host, queue| {
            ask_result(host, queue, of_namespace(Request::get_feature(id)))
        })?;
        let request = of_namespace(Request::set_feature(id, 0));
        survey.send(place, format!("feature/{id:#04x}/set"), request)?;
    }
    let settings: [(u8, &[u32]); 4] = [
        (feature::WRITE_CACHE, &[0, 1]),
        (feature::QUEUE_COUNT, &[0, 0x0003_0001, 0xffff, 0xffff_0000]),
        (
            feature::ASYNC_EVENTS,
            &[0, 0xff, 1 << 8, 1 << 9, 1 << 11, 1 << 31],
        ),
        (feature::KEEP_ALIVE_TIMER, &[0, 60_000, 60_001]),
    ];
    for (id, values) in settings {
        survey.start_afresh();
        for select in 1..=4 {
            let request = Request::get_feature(id).dword::<10>(select << 8);
            survey.send(place, format!("feature/{id:#04x}/select/{select}"), request)?;
        }
        let request = Request::set_feature(id, 0).dword::<10>(SAVE);
        survey.send(place, format!("feature/{id:#04x}/save"), request)?;
        for &value in values {
            survey.at(
                place,
                format!("feature/{id:#04x}/keeps/{value:#x}"),
                |host, queue| match survey::ask(host, queue, Request::set_feature(id, value))? {
                    answer if answer == "ok" => ask_result(host, queue, Request::get_feature(id)),
                    refusal => Ok(refusal),
                },
            )?;
        }
    }
    let (host_id, behavior) = (feature::HOST_ID, feature::HOST_BEHAVIOR);
    for (case, request) in [
        (
            "0x81/get/extended",
            Request::get_feature(host_id).dword::<11>(1).receive(16),
        ),
        ("0x81/get/plain", Request::get_feature(host_id).receive(8)),
        (
            "0x81/set/extended",
            Request::set_feature(host_id, 1).send([1; 16]),
        ),
        ("0x16/get/data", Request::get_feature(behavior).receive(512)),
        (
            "0x16/set/data",
            Request::set_feature(behavior, 0).send([0; 512]),
        ),
    ] {
        survey.send(place, format!("feature/{case}"), request)?;
    }
    Ok(())
}

/// Event requests stay unanswered, so each case has a controller of its own.
fn events(survey: &mut Survey, place: Place) -> Result<()> {
    for (case, count, abort) in [("4", 4, false), ("5", 5, false), ("abort", 1, true)] {
        survey.start_afresh();
        survey.at(place, format!("events/{case}"), |host, queue| {
            let mut last = 0;
            for _ in 0..count {
                last = queue.submit(Request::new(admin::ASYNC_EVENT))?;
            }
            if abort {
                queue.submit(Request::new(admin::ABORT).dword::<10>(u32::from(last) << 16))?;
            }
            // Whatever is answered at once comes before the third round trip ends.
            let mut answers = Vec::new();
            for _ in 0..3 {
                let mut reply = execute(host, queue, Request::get_property(property::VERSION))?;
                while reply.result() < 1 << 16 {
                    answers.push(survey::status(&reply));
                    reply = survey::reply(host, queue)?;
                }
            }
            answers.sort();
            Ok(format!("[{}]", answers.join(", ")))
        })?;
    }
    Ok(())
}

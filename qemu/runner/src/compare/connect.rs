//! Cases about making a controller: private data, Connect, and properties.

use anyhow::Result;
use initiator::{Carriage, ControllerOptions, QueueOptions, Request, State};
use nvmf::wire::codes::{ALL_NAMESPACES, admin, fabrics, feature, identify, log, nvm, property};
use nvmf::wire::{ConnectData, DISCOVERY_NQN};

use super::PRIVATE_NQN;
use super::survey::{
    self, Controller, Host, Place, Queue, Survey, ask_result, connect, execute, status,
};
use crate::bench::{ADDRESS, NQN, RAM_NAMESPACE};

const ENTRIES: u16 = 32;
const ANY: u16 = ConnectData::ANY_CONTROLLER;
/// CC, as Linux sets it.
const ENABLED: u32 = 0x0046_0001;

pub(super) fn ask(survey: &mut Survey) -> Result<()> {
    private_data(survey)?;
    admin_connects(survey)?;
    io_connects(survey)?;
    too_early(survey)?;
    properties(survey)
}

fn open(host: &Host, queue_id: u16, controller_id: u16) -> initiator::Result<Queue> {
    Queue::open(
        host,
        ADDRESS,
        &QueueOptions::new(queue_id, ENTRIES, controller_id),
    )
}

fn private_data(survey: &mut Survey) -> Result<()> {
    let mut dial = |case: String, options: QueueOptions| {
        survey.alone(format!("dial/{case}"), |host| {
            Ok(match Queue::open(host, ADDRESS, &options)?.state() {
                State::Open(data) if data.len() >= 4 => {
                    format!("accepted {}", u16::from_le_bytes([data[2], data[3]]))
                }
                _ => "accepted".into(),
            })
        })
    };
    for length in [0, 4, 10, 31, 32, 48] {
        let mut options = QueueOptions::new(0, ENTRIES, 0);
        options.private_data.resize(length, 0);
        dial(format!("length/{length}"), options)?;
    }
    let fields: [(&str, u16, usize, &[u16]); 8] = [
        ("format", 0, 0, &[1, 0xffff]),
        ("qid", 0, 2, &[1, 128, 129, 0xffff]),
        ("admin-hrqsize", 0, 4, &[0, 1, 31, 33, 1024]),
        ("admin-hsqsize", 0, 6, &[0, 1, 30, 32, 127]),
        ("io-hrqsize", 1, 4, &[0, 1, 1024]),
        ("io-hsqsize", 1, 6, &[0, 1, 127, 128, 255]),
        ("cntlid", 1, 8, &[0x1234, 0xffff]),
        ("reserved", 0, 30, &[0xffff]),
    ];
    for (field, queue_id, at, values) in fields {
        for value in values {
            let mut options = QueueOptions::new(queue_id, ENTRIES, 0);
            options.private_data[at..][..2].copy_from_slice(&value.to_le_bytes());
            dial(format!("{field}/{value}"), options)?;
        }
    }
    Ok(())
}

fn named(subsystem: &str, host: &str) -> ControllerOptions {
    let mut options = ControllerOptions::new(ADDRESS, subsystem);
    options.host = host.into();
    options
}

/// A name that is `length` bytes long.
fn long_name(length: usize) -> String {
    format!("{NQN:x<length$}")
}

fn admin_connects(survey: &mut Survey) -> Result<()> {
    let options = Place::Admin.options();
    let good = || options.connect_command(0, ENTRIES, ANY);
    let between =
        |subsystem: &str, host: &str| named(subsystem, host).connect_command(0, ENTRIES, ANY);
    let mut cases = Vec::from(
        [
            ("good", good()),
            ("plain-key", good().carried(Carriage::Keyed)),
            ("in-capsule", good().carried(Carriage::InCapsule)),
            ("format", good().dword::<10>(1)),
            ("qid", options.connect_command(1, ENTRIES, ANY)),
            ("no-flow-control", good().dword::<11>(4 << 16)),
            ("reserved-attributes", good().dword::<11>(0xe0 << 16)),
            ("longest-kato", good().dword::<12>(u32::MAX)),
            ("prp", good().flags(0)),
            ("fused", good().flags(0x41)),
            (
                "data/none",
                Request::fabrics(fabrics::CONNECT).dword::<11>(31),
            ),
            ("data/short", good().claim(1020)),
            ("data/long", good().send([0; 2048])),
            ("data/zeroes", good().send([0; 1024])),
            ("subsystem/discovery", between(DISCOVERY_NQN, NQN)),
            ("subsystem/unknown", between(&format!("{NQN}x"), NQN)),
            ("subsystem/prefix", between(&NQN[..20], NQN)),
            ("subsystem/capitals", between(&NQN.to_uppercase(), NQN)),
            ("subsystem/empty", between("", NQN)),
            ("subsystem/unterminated", between(&long_name(256), NQN)),
            (
                "host/allowed",
                between(PRIVATE_NQN, &format!("{PRIVATE_NQN}-host")),
            ),
            ("host/not-allowed", between(PRIVATE_NQN, NQN)),
            ("host/not-an-nqn", between(NQN, "host")),
            ("host/longest", between(NQN, &long_name(223))),
            ("host/empty", between(NQN, "")),
            ("host/bad/control", between(NQN, "nqn.\n")),
            ("host/bad/too-long", between(NQN, &long_name(224))),
            ("host/bad/unterminated", between(NQN, &long_name(256))),
        ]
        .map(|(case, request)| (case.to_owned(), request)),
    );
    for entries in [1, 2, 31, 33, 34, 129, 0] {
        let request = options.connect_command(0, entries, ANY);
        cases.push((format!("sqsize/{}", entries.wrapping_sub(1)), request));
    }
    for id in [0, 1, 0xfff0, 0xfffe] {
        cases.push((
            format!("cntlid/{id:#x}"),
            options.connect_command(0, ENTRIES, id),
        ));
    }
    for (case, request) in cases {
        survey.alone(format!("connect/admin/{case}"), |host| {
            survey::ask(host, &mut open(host, 0, 0)?, request)
        })?;
    }
    survey.alone("connect/admin/after-a-refusal", |host| {
        let mut queue = open(host, 0, 0)?;
        execute(host, &mut queue, between("", NQN))?;
        survey::ask(host, &mut queue, good())
    })?;
    survey.alone("connect/admin/twice", |host| {
        survey::ask(host, &mut connect(host, options.clone())?.admin, good())
    })?;
    for flow_control in [true, false] {
        survey.alone(format!("connect/admin/heads/{flow_control}"), |host| {
            let (mut queue, mut options) = (open(host, 0, 0)?, options.clone());
            options.flow_control = flow_control;
            let mut head = |request| Ok(execute(host, &mut queue, request)?.response.sq_head.get());
            let mut heads = vec![head(options.connect_command(0, 4, ANY))];
            heads.extend((0..5).map(|_| head(Request::get_property(property::STATUS))));
            Ok(format!(
                "{:x?}",
                heads.into_iter().collect::<initiator::Result<Vec<_>>>()?
            ))
        })?;
    }
    Ok(())
}

fn io_connects(survey: &mut Survey) -> Result<()> {
    type Make = fn(&ControllerOptions, u16) -> Request;
    let cases: [(&str, u16, Make); 14] = [
        ("good", 2, |own, id| own.connect_command(2, ENTRIES, id)),
        ("in-capsule", 2, |own, id| {
            own.connect_command(2, ENTRIES, id)
                .carried(Carriage::InCapsule)
        }),
        ("format", 2, |own, id| {
            own.connect_command(2, ENTRIES, id).dword::<10>(1)
        }),
        ("qid/zero", 2, |own, id| own.connect_command(0, ENTRIES, id)),
        ("qid/in-use", 1, |own, id| {
            own.connect_command(1, ENTRIES, id)
        }),
        ("qid/not-dialled", 2, |own, id| {
            own.connect_command(3, ENTRIES, id)
        }),
        ("qid/too-high", 2, |own, id| {
            own.connect_command(129, ENTRIES, id)
        }),
        ("sqsize/0", 2, |own, id| own.connect_command(2, 1, id)),
        ("sqsize/not-dialled", 2, |own, id| {
            own.connect_command(2, 64, id)
        }),
        ("sqsize/128", 2, |own, id| own.connect_command(2, 129, id)),
        ("cntlid/unknown", 2, |own, _| {
            own.connect_command(2, ENTRIES, 0xffef)
        }),
        ("cntlid/any", 2, |own, _| {
            own.connect_command(2, ENTRIES, ANY)
        }),
        ("other-host", 2, |_, id| {
            named(NQN, NQN).connect_command(2, ENTRIES, id)
        }),
        ("other-subsystem", 2, |own, id| {
            named(PRIVATE_NQN, &own.host).connect_command(2, ENTRIES, id)
        }),
    ];
    for (case, queue_id, make) in cases {
        survey.alone(format!("connect/io/{case}"), |host| {
            let mut controller = connect(host, Place::Admin.options())?;
            (controller.admin).run(Request::set_feature(feature::QUEUE_COUNT, 0x0003_0003))?;
            controller.connect_io_queue(1)?;
            let request = make(&controller.options, controller.id);
            survey::ask(host, &mut open(host, queue_id, controller.id)?, request)
        })?;
    }
    let join = |host: &Host, controller: Controller, queue_id| {
        let request = (controller.options).connect_command(queue_id, ENTRIES, controller.id);
        survey::ask(host, &mut open(host, queue_id, controller.id)?, request)
    };
    survey.alone("connect/io/qid/not-granted", |host| {
        join(host, connect(host, Place::Io.options())?, 2)
    })?;
    survey.alone("connect/io/discovery", |host| {
        join(host, connect(host, Place::Discovery.options())?, 1)
    })?;
    survey.alone("connect/io/disabled", |host| {
        join(
            host,
            Controller::connect_admin(host, Place::Admin.options())?,
            1,
        )
    })?;
    survey.alone("connect/io/other-host-id", |host| {
        let mut controller = connect(host, Place::Admin.options())?;
        controller.options.host_id = [7; 16];
        join(host, controller, 1)
    })
}

/// Commands before Connect, and to a controller that is not running.
fn too_early(survey: &mut Survey) -> Result<()> {
    for (name, request) in [
        ("identify", Request::identify(identify::CONTROLLER, 0)),
        (
            "log",
            Request::log(log::SMART, 0, 512).namespace(ALL_NAMESPACES),
        ),
        ("feature", Request::get_feature(feature::QUEUE_COUNT)),
        ("keep-alive", Request::new(admin::KEEP_ALIVE)),
        ("flush", Request::new(nvm::FLUSH).namespace(RAM_NAMESPACE)),
        ("get-property", Request::get_property(property::STATUS)),
        (
            "set-property",
            Request::set_property(property::CONFIGURATION, ENABLED),
        ),
        ("unknown-fabrics", Request::fabrics(0x10)),
    ] {
        for (place, queue_id) in [("admin", 0), ("io", 1)] {
            survey.alone(format!("unconnected/{place}/{name}"), |host| {
                survey::ask(host, &mut open(host, queue_id, 0)?, request.clone())
            })?;
        }
        for state in ["new", "reset", "shut-down"] {
            survey.alone(format!("stopped/{state}/{name}"), |host| {
                let mut controller = Controller::connect_admin(host, Place::Admin.options())?;
                match state {
                    "reset" => controller.enable().and_then(|()| controller.reset())?,
                    "shut-down" => controller.enable().and_then(|()| controller.shut_down())?,
                    _ => {}
                }
                survey::ask(host, &mut controller.admin, request.clone())
            })?;
        }
    }
    Ok(())
}

fn properties(survey: &mut Survey) -> Result<()> {
    let access =
        |kind, offset: u32, size| Request::fabrics(kind).dword::<10>(size).dword::<11>(offset);
    for offset in (0..0x70)
        .step_by(4)
        .chain([1, 0x15, 0xe00, 0x1000, u32::MAX])
    {
        for (width, size) in [("4", 0), ("8", 1), ("reserved", 2)] {
            let case = |verb| format!("property/{verb}/{offset:#04x}/{width}");
            survey.at(Place::Admin, case("get"), |host, queue| {
                ask_result(host, queue, access(fabrics::PROPERTY_GET, offset, size))
            })?;
            let set = access(fabrics::PROPERTY_SET, offset, size).dword::<12>(ENABLED);
            survey.send(Place::Admin, case("set"), set)?;
        }
    }
    let cases: [(&str, &[u32]); 13] = [
        ("enable", &[ENABLED]),
        ("enable-twice", &[ENABLED, ENABLED]),
        ("no-entry-sizes", &[1]),
        ("wrong-entry-sizes", &[0x0057_0001]),
        ("page-size", &[ENABLED | 1 << 7]),
        ("arbitration", &[ENABLED | 1 << 11]),
        ("command-set", &[ENABLED | 1 << 4]),
        ("all-command-sets", &[ENABLED | 6 << 4]),
        ("reset", &[ENABLED, ENABLED & !1]),
        ("reset-and-enable", &[ENABLED, ENABLED & !1, ENABLED]),
        ("shutdown", &[ENABLED, ENABLED | 1 << 14]),
        ("abrupt-shutdown", &[ENABLED, ENABLED | 2 << 14]),
        (
            "shutdown-and-enable",
            &[ENABLED, ENABLED | 1 << 14, 0, ENABLED],
        ),
    ];
    for (case, values) in cases {
        survey.alone(format!("csts-after/{case}"), |host| {
            let queue = &mut Controller::connect_admin(host, Place::Admin.options())?.admin;
            for &value in values {
                let reply = execute(
                    host,
                    queue,
                    Request::set_property(property::CONFIGURATION, value),
                )?;
                if reply.status().code() != 0 {
                    return Ok(status(&reply));
                }
            }
            ask_result(host, queue, Request::get_property(property::STATUS))
        })?;
    }
    Ok(())
}

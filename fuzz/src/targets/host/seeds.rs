//! Conversations to start from.

use nvmf::wire::codes::{FABRICS, admin, fabrics, log, nvm, property};
use nvmf::wire::{Command, ConnectData, DISCOVERY_NQN, Keyed, Sgl};
use zerocopy::IntoBytes;

use super::catalog::{CLOSED_NQN, INACCESSIBLE, KEYED_HOSTS, OPEN_NQN, OTHER_STORAGE};
use super::{ADMIT, CHANGE, CLOSE, COMMAND, CONNECT, PROVE, STREAM, WAIT, WORK};
use crate::input::chunk;

type Script = Vec<u8>;

fn capsule(opcode: u8, namespace: u8, length: u32, dwords: &[u32]) -> Command {
    let mut command = Command::new(opcode);
    command.namespace = u32::from(namespace).into();
    command.sgl = Sgl::keyed(Keyed {
        address: 0,
        length,
        key: 1,
        invalidate: true,
    });
    (command.dwords.as_mut_bytes())[..size_of_val(dwords)].copy_from_slice(dwords.as_bytes());
    command
}

fn step(kind: u8, queue: u8, command: Command, data: &[u8]) -> Script {
    [&[kind | queue << 3], command.as_bytes(), &chunk(data)].concat()
}

fn on(queue: u8, command: Command) -> Script {
    step(COMMAND, queue, command, &[0; 32])
}

/// Queues 0 and 1 are the first controller's admin and I/O queues, and 2 and 3 the second's.
fn connect(queue: u8, subsystem: &str, host: &str) -> Script {
    let (number, queue_id) = (queue / 2 + 1, u16::from(queue % 2));
    let controller = [ConnectData::ANY_CONTROLLER, number.into()][usize::from(queue_id)];
    let mut private_data = [0; 16];
    private_data[1..4].copy_from_slice(&[queue_id, 32, 31]);
    let dwords = [u32::from(queue_id) << 16, 31, 9000];
    let command = capsule(FABRICS, fabrics::CONNECT, 1024, &dwords);
    let parts: [&[u8]; _] = [
        &[ADMIT | queue << 3],
        &chunk(private_data.as_bytes()),
        &[CONNECT | queue << 3],
        command.as_bytes(),
        &[number],
        controller.as_bytes(),
        &chunk(subsystem.as_bytes()),
        &chunk(host.as_bytes()),
    ];
    parts.concat()
}

/// Queues 0 and 1, over TCP, as far as a read.
fn serving_over_tcp() -> Script {
    let streamed = |command, length| Command {
        sgl: Sgl::streamed(length),
        ..command
    };
    let connect = |queue: u8, controller: u16| {
        let dwords = [u32::from(queue) << 16, 31, 9000];
        let command = streamed(capsule(FABRICS, fabrics::CONNECT, 0, &dwords), 1024);
        let parts: [&[u8]; _] = [
            &[ADMIT | STREAM | queue << 3],
            command.as_bytes(),
            &[CONNECT | queue << 3],
            command.as_bytes(),
            &[1],
            controller.as_bytes(),
            &chunk(OPEN_NQN.as_bytes()),
            &chunk(b"host"),
        ];
        parts.concat()
    };
    let script = [
        connect(0, ConnectData::ANY_CONTROLLER),
        configure(0, 0x46_0001),
        on(0, streamed(capsule(admin::IDENTIFY, 0, 0, &[1]), 4096)),
        connect(1, 1),
        on(1, streamed(capsule(nvm::READ, 1, 0, &[]), 512)),
    ];
    script.concat()
}

fn configure(queue: u8, value: u32) -> Script {
    let dwords = [0, property::CONFIGURATION, value];
    on(queue, capsule(FABRICS, fabrics::PROPERTY_SET, 0, &dwords))
}

fn start(queue: u8, subsystem: &str) -> Script {
    [
        connect(queue, subsystem, "host"),
        configure(queue, 0x46_0001),
    ]
    .concat()
}

fn serving(queue: u8) -> Script {
    let identify = on(queue, capsule(admin::IDENTIFY, 0, 4096, &[1]));
    let io = connect(queue + 1, OPEN_NQN, "host");
    [start(queue, OPEN_NQN), identify, io].concat()
}

fn get_log(page: u8) -> Script {
    let dwords = [127 << 16 | u32::from(page)];
    on(0, capsule(admin::GET_LOG_PAGE, 0, 512, &dwords))
}

fn authenticate(queue: u8, host: &str, is_mutual: bool) -> Script {
    let carrier = |kind, length| capsule(FABRICS, kind, length, &[0xe901_0100, length]);
    let send = |kind, data: &[u8]| {
        step(
            kind,
            queue,
            carrier(fabrics::AUTHENTICATION_SEND, 400),
            data,
        )
    };
    let receive = [
        vec![WORK, 31],
        on(queue, carrier(fabrics::AUTHENTICATION_RECEIVE, 4096)),
    ];
    let mut negotiate = [0; 44];
    negotiate[7..13].copy_from_slice(&[1, 1, 0, 1, 2, 1]);
    negotiate[43] = 1;
    let mut script = vec![
        connect(queue, OPEN_NQN, host),
        send(COMMAND, &negotiate),
        receive.concat(),
        send(PROVE, &[0, 0, 0, 0, 0, 0, 0, 0, is_mutual.into(), 0, 0, 0]),
        receive.concat(),
    ];
    script.extend(is_mutual.then(|| send(COMMAND, &[1, 4])));
    script.concat()
}

fn reservations() -> Script {
    let change = |queue, opcode, control, keys: [u64; 2]| {
        let command = capsule(opcode, 1, 16, &[control]);
        step(COMMAND, queue, command, keys.as_bytes())
    };
    let report = |queue| on(queue, capsule(nvm::RESERVATION_REPORT, 1, 256, &[63, 1]));
    let script = [
        serving(0),
        serving(2),
        change(1, nvm::RESERVATION_REGISTER, 0, [0, 1]),
        change(3, nvm::RESERVATION_REGISTER, 0, [0, 2]),
        change(1, nvm::RESERVATION_ACQUIRE, 0x300, [1, 0]),
        change(3, nvm::RESERVATION_ACQUIRE, 0x201, [2, 1]),
        report(1),
        on(1, capsule(nvm::READ, 1, 512, &[])),
        get_log(log::RESERVATION_NOTIFICATION),
        change(3, nvm::RESERVATION_RELEASE, 0x200, [2, 0]),
        report(3),
    ];
    script.concat()
}

pub fn seeds() -> Vec<Script> {
    let status = [0, property::STATUS];
    let notices = [
        on(0, capsule(admin::SET_FEATURES, 0, 0, &[0x0b, 0x900])),
        on(0, capsule(admin::ASYNC_EVENT, 0, 0, &[])),
        vec![CHANGE, INACCESSIBLE | OTHER_STORAGE],
        get_log(log::ANA),
        on(0, capsule(admin::IDENTIFY, 0, 4096, &[2])),
        get_log(log::CHANGED_NAMESPACES),
    ];
    let steps = [
        on(0, capsule(FABRICS, fabrics::PROPERTY_GET, 0, &status)),
        on(0, capsule(admin::IDENTIFY, 1, 4096, &[0])),
        get_log(log::ERRORS),
        on(0, capsule(admin::SET_FEATURES, 0, 0, &[0x06, 0])),
        on(0, capsule(admin::GET_FEATURES, 0, 0, &[0x07])),
        notices.concat(),
        on(1, capsule(nvm::READ, 7, 4096, &[999])),
        on(1, capsule(nvm::WRITE, 1, 1024, &[998, 0, 1])),
        on(1, capsule(nvm::DATASET_MANAGEMENT, 1, 32, &[1, 4])),
        on(1, capsule(nvm::COPY, 1, 32, &[5])),
        configure(0, 0x46_4001),
        vec![WORK | 0x80, 0, CLOSE | 1 << 3, WAIT, 100],
    ];
    let [keyed, with_group] = KEYED_HOSTS;
    let mut seeds = steps.map(|step| [serving(0), step].concat()).to_vec();
    seeds.extend([
        [start(0, DISCOVERY_NQN), get_log(log::DISCOVERY)].concat(),
        [start(0, CLOSED_NQN), start(0, OPEN_NQN)].concat(),
        reservations(),
        serving_over_tcp(),
        [authenticate(0, with_group, false), configure(0, 0x46_0001)].concat(),
        [
            authenticate(0, keyed, true),
            configure(0, 0x46_0001),
            authenticate(1, keyed, false),
            on(1, capsule(nvm::READ, 1, 512, &[])),
        ]
        .concat(),
    ]);
    seeds
}

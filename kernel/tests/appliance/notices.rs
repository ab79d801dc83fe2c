//! The discovery notice. Only a new address changes the log, and that ends every connection, so
//! this conversation is with the target logic itself.

use nvmf::wire::{ConnectData, Status};
use nvmf::{Action, Catalog, QueueId, Target, Usage, UsageSource};
use zerocopy::{FromZeros, IntoBytes};

use crate::harness::*;

const ADMIN: QueueId = QueueId(0);
const LOG_CHANGED: u64 = 0x0070_f002;
const RETAIN_EVENT: u32 = 1 << 15;

struct Unused;

impl UsageSource for Unused {
    fn usage(&self, _: u32) -> impl Iterator<Item = Usage> {
        std::iter::empty()
    }
}

struct Discovery {
    target: Target,
    last_address: u8,
}

impl Discovery {
    fn connect() -> Self {
        let mut target = Target::new(Catalog::default(), 1, |_| false);
        target
            .admit(
                ADMIN,
                [192, 0, 2, 1].into(),
                &QueueOptions::new(0, 32, 0).private_data,
            )
            .unwrap();
        let mut data = ConnectData::new_zeroed();
        data.controller_id = 0xffff.into();
        data.subsystem_nqn[..DISCOVERY.len()].copy_from_slice(DISCOVERY.as_bytes());
        data.host_nqn[0] = b'h';
        let connect = Request::fabrics(0x01).dword::<11>(31).command;
        target.submit((ADMIN, 0), connect, 1024, data.as_bytes().into(), &Unused);
        let mut discovery = Self {
            target,
            last_address: 10,
        };
        discovery.send(Request::set_property(CC, ENABLED), 0);
        discovery
    }

    /// Gives the results of the commands that complete.
    fn send(&mut self, request: Request, length: u32) -> Vec<u64> {
        self.target
            .submit((ADMIN, 0), request.command, length, Vec::new(), &Unused);
        self.results()
    }

    fn change_log(&mut self) -> Vec<u64> {
        self.last_address += 1;
        self.target
            .set_address([192, 0, 2, self.last_address].into());
        self.results()
    }

    fn results(&mut self) -> Vec<u64> {
        let result = |action| match action {
            Action::Respond(_, _, outcome) => {
                assert_eq!(outcome.status, Status::SUCCESS);
                Some(outcome.result)
            }
            _ => None,
        };
        std::iter::from_fn(|| self.target.next_action())
            .filter_map(result)
            .collect()
    }
}

#[test]
fn a_notice_needs_enabling_waits_for_a_request_and_is_masked_until_the_log_is_read() {
    const NOTHING: [u64; 0] = [];
    let mut discovery = Discovery::connect();
    assert_eq!(discovery.send(event_request(), 0), NOTHING);
    assert_eq!(discovery.change_log(), NOTHING);
    discovery.send(Request::set_feature(0x0b, 1 << 31), 0);
    assert_eq!(discovery.change_log(), [LOG_CHANGED]);

    discovery.send(Request::log(0x70, 0, 16), 16);
    assert_eq!(discovery.change_log(), NOTHING);
    assert_eq!(discovery.send(event_request(), 0), [LOG_CHANGED]);

    assert_eq!(discovery.send(event_request(), 0), NOTHING);
    discovery.send(Request::log(0x70, 0, 16).dword::<10>(RETAIN_EVENT), 16);
    assert_eq!(discovery.change_log(), NOTHING);
    discovery.send(Request::log(0x70, 0, 16), 16);
    assert_eq!(discovery.change_log(), [LOG_CHANGED]);
}

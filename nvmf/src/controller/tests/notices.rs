//! Asynchronous events.

use super::*;
use crate::wire::codes::{admin, log};

const DISCOVERY_LOG_CHANGED: u64 = 0x0070_f002;
const RETAIN_EVENT: u32 = 1 << 15;

#[test]
fn a_notice_needs_enabling_waits_for_a_request_and_is_masked_until_the_log_is_read() {
    let mut owner = Owner::new();
    let queue = owner
        .connect(path(1, "nqn.a", DISCOVERY_NQN))
        .unwrap()
        .admin;
    let request = |owner: &mut Owner| owner.submit(queue, command(admin::ASYNC_EVENT, &[]), 0, &[]);
    let notice = |owner: &mut Owner, tag| owner.response(queue, tag).map(|it| it.result);
    let mut addresses = 10..;
    let mut change_log = |owner: &mut Owner| {
        let address = [192, 0, 2, addresses.next().unwrap()];
        owner.target.set_addresses(crate::Addresses {
            v4: Some(address.into()),
            v6: None,
        });
        owner.settle();
    };
    let read = get_log(log::DISCOVERY, 0, 16);

    let tag = request(&mut owner);
    change_log(&mut owner);
    assert_eq!(notice(&mut owner, tag), None);
    owner.ask(queue, set_feature(feature::ASYNC_EVENTS, 1 << 31), 0);
    change_log(&mut owner);
    assert_eq!(notice(&mut owner, tag), Some(DISCOVERY_LOG_CHANGED));

    owner.ask(queue, read, 16);
    change_log(&mut owner);
    let tag = request(&mut owner);
    assert_eq!(notice(&mut owner, tag), Some(DISCOVERY_LOG_CHANGED));

    let (tag, mut retaining) = (request(&mut owner), read);
    retaining.dwords[0] |= RETAIN_EVENT;
    owner.ask(queue, retaining, 16);
    change_log(&mut owner);
    assert_eq!(notice(&mut owner, tag), None);
    owner.ask(queue, read, 16);
    change_log(&mut owner);
    assert_eq!(notice(&mut owner, tag), Some(DISCOVERY_LOG_CHANGED));
}

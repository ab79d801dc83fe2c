//! What reservation commands cost, and who finds room to register.

use alloc::format;
use alloc::sync::Arc;

use super::*;
use crate::Access;
use crate::wire::codes::nvm;

/// An opcode, CDW10 and both keys.
type Step = (u8, u32, [u64; 2]);

const REGISTER: Step = (nvm::RESERVATION_REGISTER, 0, [0, 1]);
const ACQUIRE: Step = (nvm::RESERVATION_ACQUIRE, 0x100, [1, 0]);
const RELEASE: Step = (nvm::RESERVATION_RELEASE, 0x100, [1, 0]);

/// The open subsystem alone, with so many namespaces.
fn with_namespaces(connection_memory: u64, count: u32) -> Catalog {
    let mut catalog = catalog(connection_memory);
    catalog.subsystems.truncate(1);
    let first = catalog.subsystems[0].namespaces[0];
    let numbered = |id| Namespace {
        id,
        volume: id,
        ..first
    };
    catalog.subsystems[0].namespaces = (1..=count).map(numbered).collect();
    catalog
}

impl Owner {
    /// Gives a new controller's admin queue and its one I/O queue.
    fn enter(&mut self, host: &str) -> (QueueId, QueueId) {
        let to = self.connect(path(1, host, OPEN)).unwrap();
        (to.admin, self.open(to.path, (1, 8), to.id).unwrap().0)
    }

    /// Submits a command, and takes no action yet.
    fn post(&mut self, queue: QueueId, namespace: u32, (opcode, control, keys): Step) -> u16 {
        let mut command = command(opcode, &[control]);
        command.namespace = namespace.into();
        self.last_tag += 1;
        let data = keys.as_bytes().into();
        (self.target).submit((queue, self.last_tag), command, 16, data, &Unused);
        self.last_tag
    }

    fn end_settles(&mut self) {
        for action in core::mem::take(&mut self.asked) {
            if let Action::Settle(_, ticket) = action {
                self.target.settled(ticket);
            }
        }
        self.settle();
    }

    fn execute(&mut self, queue: QueueId, namespace: u32, step: Step) -> Status {
        let tag = self.post(queue, namespace, step);
        self.settle();
        self.end_settles();
        self.response(queue, tag).unwrap().status
    }

    fn view(&self, queue: QueueId) -> Arc<[Namespace]> {
        self.bindings[&queue].namespaces.clone().unwrap()
    }
}

#[test]
fn a_batch_gives_out_one_shared_view_and_the_next_waits_for_it_to_settle() {
    let mut owner = Owner::serving(with_namespaces(1 << 30, 4));
    let (_, holder) = owner.enter("nqn.holder");
    let others = ["nqn.a", "nqn.b"].map(|host| owner.enter(host).1);
    for id in 1..=4 {
        assert_eq!(owner.execute(holder, id, REGISTER), Status::SUCCESS);
    }
    let before = owner.actions;
    for step in [ACQUIRE, RELEASE] {
        (1..=4).for_each(|id| _ = owner.post(holder, id, step));
    }
    owner.settle();
    // A Bind for each other host, and a Settle for each namespace.
    assert_eq!(owner.actions - before, 2 + 4);
    let [first, second] = others.map(|it| owner.view(it));
    assert!(Arc::ptr_eq(&first, &second));
    assert!(first.iter().all(|it| it.access == Access::WriteReserved));

    owner.end_settles();
    assert!(Arc::ptr_eq(&owner.view(others[0]), &owner.view(holder)));
    owner.end_settles();
    assert_eq!(owner.responses.len(), 8);
}

#[test]
fn a_command_whose_namespace_goes_while_it_waits_fails() {
    let mut owner = Owner::serving(with_namespaces(1 << 30, 2));
    let (_, queue) = owner.enter("nqn.a");
    let tag = owner.post(queue, 2, REGISTER);
    owner.target.replace_catalog(with_namespaces(1 << 30, 1));
    owner.settle();
    assert_eq!(
        owner.response(queue, tag).unwrap().status,
        Status::INVALID_NAMESPACE
    );
}

#[test]
fn a_command_that_changes_nothing_is_not_enforced_again() {
    let mut owner = Owner::new();
    let (_, queue) = owner.enter("nqn.a");
    for step in [REGISTER, REGISTER, RELEASE, ACQUIRE, ACQUIRE] {
        assert_eq!(owner.execute(queue, 1, step), Status::SUCCESS);
    }
    assert_eq!(CONSOLE.take().matches("with 1 registrant").count(), 2);
}

#[test]
fn a_registrant_that_is_shut_out_gives_way_and_its_fence_stays() {
    // Write Exclusive, by one holder and by all registrants.
    for control in [0x100, 0x500] {
        let mut catalog = with_namespaces(1 << 30, 1);
        let mut owner = Owner::serving(catalog.clone());
        for number in 0..128 {
            let (admin, queue) = owner.enter(&format!("nqn.{number}"));
            assert_eq!(owner.execute(queue, 1, REGISTER), Status::SUCCESS);
            owner.execute(queue, 1, (nvm::RESERVATION_ACQUIRE, control, [1, 0]));
            owner.close(admin);
        }
        let [heir, fenced] = ["nqn.heir", "nqn.fenced"].map(|host| owner.enter(host).1);
        let register = (nvm::RESERVATION_REGISTER, 0, [0, 2]);
        assert_eq!(owner.execute(heir, 1, register), Status::INTERNAL_ERROR);

        catalog.subsystems[0].allowed_hosts = Some(["nqn.heir".into(), "nqn.fenced".into()].into());
        owner.target.replace_catalog(catalog);
        owner.pass(Duration::from_secs(30));
        assert_eq!(owner.execute(heir, 1, register), Status::SUCCESS);
        assert!(CONSOLE.take().contains("has lost its registration"));
        let state = owner.target.reservations(1).unwrap();
        assert_eq!(state.registrant_count(), 128);
        assert_eq!(state.holder(), (control == 0x100).then_some("nqn.0"));
        assert_eq!(owner.view(fenced)[0].access, Access::WriteReserved);

        let preempt = (nvm::RESERVATION_ACQUIRE, control | 1, [2, 1]);
        assert_eq!(owner.execute(heir, 1, preempt), Status::SUCCESS);
        assert_eq!(owner.view(heir)[0].access, Access::Full);
        assert_eq!(owner.view(fenced)[0].access, Access::WriteReserved);
    }
}

#[test]
fn registrations_stay_within_a_small_machines_memory() {
    const MEMORY: u64 = 3 << 20;
    let mut owner = Owner::serving(with_namespaces(MEMORY, 4));
    let fill = |owner: &mut Owner, namespaces| {
        owner
            .target
            .replace_catalog(with_namespaces(MEMORY, namespaces));
        for number in 0..128 {
            let (admin, queue) = owner.enter(&format!("nqn.{number}"));
            for id in 1..=namespaces {
                let status = owner.execute(queue, id, REGISTER);
                assert!([Status::SUCCESS, Status::INTERNAL_ERROR].contains(&status));
            }
            owner.close(admin);
        }
        let states = (1..=namespaces).filter_map(|volume| owner.target.reservations(volume));
        states.map(|it| it.registrant_count() as u64).sum::<u64>()
    };
    assert_eq!(fill(&mut owner, 4), 4 * 128);
    // The first four keep what they have, so the new ones cannot all have their share.
    assert_eq!(fill(&mut owner, 32), MEMORY / 16 / 320);
    let set_aside = owner.target.ledger.memory();
    assert!(set_aside >= MEMORY / 16 - 320);
    assert_eq!(
        owner.target.hosts.capacity.bytes + set_aside,
        MEMORY / 16 * 13
    );
}

//! What RoCEv2 mode adds to a function: GIDs, address handles, and InfiniBand's QP states.

use std::net::Ipv6Addr;

use erdma::abi::roce::{
    AddressVector, AhCommand, GSI_QPN, ModifyRoceQp, PSN_MASK, QpFields, QpKind, QpReport,
    RoceState, SetGid,
};

use super::table::Table;
use super::{Answer, Device, State};
use crate::violation::{Checked, breach, require};

pub(super) const LOG_ADDRESS_HANDLES: u8 = 10;
pub(super) const LOG_GIDS: u8 = 4;
const KIND_MASK: u32 = 0xf;

pub(crate) type Gid = [u8; 16];

/// A function's own addresses, and its handles on those of others.
pub(crate) struct Addresses {
    gids: [Option<Gid>; 1 << LOG_GIDS],
    pub handles: Table<AhCommand>,
}

impl Default for Addresses {
    fn default() -> Self {
        Self {
            gids: Default::default(),
            handles: Table::new("AH", 0..1 << LOG_ADDRESS_HANDLES),
        }
    }
}

impl Addresses {
    pub fn has(&self, gid: Gid) -> bool {
        self.gids.contains(&Some(gid))
    }

    /// Where packets to `address` come from.
    pub fn source(&self, address: &AddressVector) -> Option<Gid> {
        *self.gids.get(usize::from(address.gid_index))?
    }

    pub(super) fn set_gid(&mut self, SetGid { slot, gid }: SetGid) -> Checked {
        let index = slot.index();
        let entry = self.gids.get_mut(usize::from(index));
        let entry = entry.ok_or_else(|| breach!(Number, "there is no GID entry {index}"))?;
        if !slot.delete() {
            require!(entry.is_none(), Number, "GID entry {index} is in use");
            check_family(gid, slot.ipv6())?;
        }
        *entry = (!slot.delete()).then_some(gid);
        Ok(())
    }

    pub(super) fn create_handle(&mut self, command: AhCommand) -> Checked {
        self.check(&command.address)?;
        self.handles.insert(command.number, command)
    }

    pub(super) fn destroy_handle(&mut self, AhCommand { pd, number, .. }: AhCommand) -> Checked {
        let is_its_own = self.handles.get(number)?.pd == pd;
        require!(is_its_own, Number, "AH {number} is not in PD {pd}");
        self.handles.remove(number).map(drop)
    }

    fn check(&self, address: &AddressVector) -> Checked {
        let source = self.source(address);
        let source = source.ok_or_else(|| breach!(Number, "{address:?} names no GID of ours"))?;
        check_family(source, address.flow.ipv6())?;
        check_family(address.gid, address.flow.ipv6())
    }
}

fn check_family(gid: Gid, ipv6: bool) -> Checked {
    let gid = Ipv6Addr::from(gid);
    let agrees = gid.to_ipv4_mapped().is_none() == ipv6;
    require!(agrees, Command, "the IPv6 bit is wrong for {gid}");
    Ok(())
}

/// What MODIFY_QP has told a QP.
#[derive(Clone, Copy, Default)]
pub(crate) struct Attributes {
    pub is_datagram: bool,
    pub qkey: u32,
    pub address: AddressVector,
    pub peer_qpn: u32,
    pub send_psn: u32,
    pub receive_psn: u32,
}

impl Attributes {
    /// For a QP that is created with `kind`.
    pub(super) fn new(qpn: u32, kind: u32) -> Checked<Self> {
        let kind = QpKind::from_code((kind & KIND_MASK) as u8);
        let is_datagram = kind == Some(QpKind::Datagram);
        require!(
            kind.is_some() && (is_datagram || qpn != GSI_QPN),
            Command,
            "QP {qpn} cannot be of that kind"
        );
        Ok(Self {
            is_datagram,
            ..Self::default()
        })
    }

    /// The fields that a change of state must have, if it is one that InfiniBand allows.
    fn needed(&self, from: RoceState, to: RoceState) -> Option<QpFields> {
        use RoceState::*;
        Some(match (from, to) {
            (Reset, Init) if self.is_datagram => QpFields::QKEY,
            (Init, ReadyToReceive) if !self.is_datagram => {
                QpFields::ADDRESS | QpFields::PEER_QPN | QpFields::RECEIVE_PSN
            }
            (ReadyToReceive, ReadyToSend) => QpFields::SEND_PSN,
            (_, Reset | Error)
            | (Reset | Init, Init)
            | (Init, ReadyToReceive)
            | (ReadyToSend | SendDrain, ReadyToSend | SendDrain) => QpFields::empty(),
            _ => return None,
        })
    }

    fn take(&mut self, command: &ModifyRoceQp, fields: QpFields) {
        for field in fields {
            match field {
                QpFields::QKEY => self.qkey = command.qkey,
                QpFields::ADDRESS => self.address = command.address,
                QpFields::PEER_QPN => self.peer_qpn = command.peer.qpn(),
                QpFields::SEND_PSN => self.send_psn = command.send_psn & PSN_MASK,
                QpFields::RECEIVE_PSN => self.receive_psn = command.receive_psn & PSN_MASK,
                _ => {}
            }
        }
    }
}

impl State {
    pub fn in_roce_terms(self) -> RoceState {
        match self {
            Self::Roce(state) => state,
            Self::Stopped => RoceState::Error,
            Self::Idle | Self::Connected(_) => RoceState::Reset,
        }
    }
}

impl Device {
    pub fn modify_roce_qp(&mut self, command: ModifyRoceQp) -> Checked<Answer> {
        let (qpn, code) = (command.transition.qpn(), command.transition.state());
        let fields = QpFields::from_bits_truncate(command.fields);
        let qp = self.qps.get_mut(qpn)?;
        let from = qp.state.in_roce_terms();
        let to = RoceState::from_code(code);
        let to = to.ok_or_else(|| breach!(Command, "there is no state {code}"))?;
        let needed = match qp.roce.needed(from, to) {
            Some(needed) => needed | QpFields::STATE,
            // The adapter may have stopped the QP by itself, which is no fault of the driver's.
            None if from == RoceState::Error => return Ok(None),
            None => {
                return Err(breach!(
                    Command,
                    "QP {qpn} cannot go from {from:?} to {to:?}"
                ));
            }
        };
        require!(
            fields.contains(needed),
            Command,
            "QP {qpn} needs {needed:?} to go from {from:?} to {to:?}"
        );
        if fields.contains(QpFields::ADDRESS) {
            self.addresses.check(&command.address)?;
        }
        qp.roce.take(&command, fields);
        match to {
            RoceState::Reset => qp.reset(),
            RoceState::Error => self.stop_qp(qpn),
            _ => qp.state = State::Roce(to),
        }
        Ok(Some([0; 2]))
    }

    /// A WQE runs to its end at once, so a send queue is never still draining.
    pub(super) fn query_qp(&self, qpn: u32) -> Checked<Answer> {
        let qp = self.qps.get(qpn)?;
        let report = QpReport::new()
            .with_state(qp.state.in_roce_terms() as u8)
            .with_send_psn(qp.roce.send_psn)
            .with_receive_psn(qp.roce.receive_psn);
        Ok(Some([report.into_bits(), 0]))
    }
}

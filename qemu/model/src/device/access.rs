//! What work requests do with memory regions: access, fast registration and invalidation.

use erdma::abi::command::MrType;
use erdma::abi::work::{RegisterWqe, Rights, Sge, Stag};

use super::Device;
use super::mr::{Mr, check_cover};
use crate::memory::Extent;
use crate::violation::{Breach, Rule, require};

/// Its index is beyond every MR's.
/// Alibaba's driver knows the key by its top half, and cannot connect in compatibility mode with
/// another.
pub(super) const LOCAL_DMA_KEY: u32 = 0x4ac0_ff5a;
const PAGE_SHIFT_MASK: u8 = 0x1f;

/// Why an access was refused.
#[derive(Clone, Copy)]
pub(crate) enum Denial {
    BadStag,
    OutOfBounds,
    NoRight,
    WrongPd,
    AddressWrap,
}

pub(crate) struct Denied {
    pub denial: Denial,
    pub breach: Breach,
}

/// A bad table or a bad registration makes the STag bad.
impl From<Breach> for Denied {
    fn from(breach: Breach) -> Self {
        Self {
            denial: Denial::BadStag,
            breach,
        }
    }
}

/// Who names a region: a QP's own driver, or its peer.
#[derive(Clone, Copy)]
pub(crate) struct Party {
    pub pd: u32,
    pub remote: bool,
}

impl Party {
    fn deny(self, denial: Denial, stag: u32, why: impl std::fmt::Display) -> Denied {
        let rule = if self.remote {
            Rule::RemoteAccess
        } else {
            Rule::LocalAccess
        };
        Denied {
            denial,
            breach: Breach {
                rule,
                detail: format!("STag {stag:#x} {why}"),
            },
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Invalidation {
    ExactKey,
    /// In a read with invalidate, Linux names the key before the current one.
    AnyKey,
}

impl Device {
    pub fn valid_keys(&self) -> Vec<(u32, u64, u64)> {
        let remote = Rights::REMOTE_READ | Rights::REMOTE_WRITE | Rights::REMOTE_ATOMIC;
        let describe = |index| {
            let mr = self.mrs.find(index)?;
            let open = (mr.valid || mr.kind == MrType::Dma) && mr.rights.intersects(remote);
            open.then_some((index << u8::BITS | u32::from(mr.key), mr.start, mr.length))
        };
        self.mrs.numbers().filter_map(describe).collect()
    }

    /// Checks an access, and appends the memory that it covers to `out`.
    pub fn resolve(
        &self,
        party: Party,
        right: Rights,
        sge: Sge,
        out: &mut Vec<Extent>,
    ) -> Result<(), Denied> {
        let Sge {
            address,
            length,
            stag,
        } = sge;
        let Some(last) = u64::from(length).checked_sub(1) else {
            return Ok(());
        };
        let Some(last) = address.checked_add(last) else {
            return Err(party.deny(Denial::AddressWrap, stag, format_args!("wraps at {sge:x?}")));
        };
        let direct = Extent {
            bus: address,
            len: length as usize,
        };
        if stag == LOCAL_DMA_KEY {
            if party.remote || !(Rights::LOCAL_READ | Rights::LOCAL_WRITE).contains(right) {
                return Err(party.deny(Denial::NoRight, stag, "is the local DMA key"));
            }
            out.push(direct);
            return Ok(());
        }
        let mr = self.find_mr(party, stag)?;
        if !mr.valid || mr.key != Stag::from(stag).key() {
            return Err(party.deny(Denial::BadStag, stag, "is stale, or not valid yet"));
        }
        if !mr.rights.contains(right) {
            return Err(party.deny(Denial::NoRight, stag, format_args!("lacks {right:?}")));
        }
        if mr.kind == MrType::Dma {
            out.push(direct);
            return Ok(());
        }
        if address < mr.start || last - mr.start >= mr.length {
            let (start, size) = (mr.start, mr.length);
            let why = format_args!("has {size} bytes at {start:#x}, not {length} at {address:#x}");
            return Err(party.deny(Denial::OutOfBounds, stag, why));
        }
        Ok(mr.translate(&self.memory, sge, out)?)
    }

    fn find_mr(&self, party: Party, stag: u32) -> Result<&Mr, Denied> {
        match self.mrs.find(Stag::from(stag).index()) {
            None => Err(party.deny(Denial::BadStag, stag, "names no MR")),
            Some(mr) if mr.pd != party.pd => {
                let why = format_args!("is in PD {}, and the QP in PD {}", mr.pd, party.pd);
                Err(party.deny(Denial::WrongPd, stag, why))
            }
            Some(mr) => Ok(mr),
        }
    }

    /// Checks that a work request may change this MR, and returns its index.
    fn find_fast_mr(&self, party: Party, stag: u32) -> Result<u32, Denied> {
        let fast = self.find_mr(party, stag)?.kind == MrType::FastRegister;
        require!(
            fast,
            FastRegistration,
            "STag {stag:#x} is not of a fast-register MR"
        );
        Ok(Stag::from(stag).index())
    }

    /// Runs a REG_MR WQE. `inline` has the pages, unless they are in the MR's table.
    pub fn fast_register(
        &mut self,
        party: Party,
        wqe: RegisterWqe,
        inline: Option<&[u64]>,
    ) -> Result<(), Denied> {
        let RegisterWqe {
            start,
            stag,
            attributes,
            ..
        } = wqe;
        let mr = self.mrs.get_mut(self.find_fast_mr(party, stag)?)?;
        require!(
            !mr.valid,
            FastRegistration,
            "STag {stag:#x} is of an MR that is still valid"
        );
        let (count, most) = (u64::from(attributes.page_count()), mr.page_count);
        require!(
            count <= most,
            FastRegistration,
            "STag {stag:#x} takes {most} pages, not {count}"
        );
        let page_shift = match attributes.has_page_shift() {
            true => wqe.page_shift as u8 & PAGE_SHIFT_MASK,
            false => mr.default_page_shift,
        };
        check_cover(
            Rule::FastRegistration,
            start,
            wqe.length.into(),
            page_shift,
            count,
        )?;
        mr.pages.clear();
        match (inline, mr.mtt) {
            (None, Some(mtt)) => {
                for index in 0..count {
                    mr.pages.push(mtt.page(&self.memory, index)?);
                }
            }
            _ => mr.pages.extend(inline.unwrap_or_default()),
        }
        (mr.start, mr.length, mr.page_shift) = (start, wqe.length.into(), page_shift);
        mr.rights = Rights::from_bits_truncate(attributes.rights());
        (mr.key, mr.valid) = (Stag::from(stag).key(), true);
        Ok(())
    }

    /// Invalidating an MR that is invalid already does no harm.
    pub fn invalidate(&mut self, party: Party, stag: u32, how: Invalidation) -> Result<(), Denied> {
        let mr = self.mrs.get_mut(self.find_fast_mr(party, stag)?)?;
        if mr.valid && how == Invalidation::ExactKey && mr.key != Stag::from(stag).key() {
            return Err(party.deny(Denial::BadStag, stag, "is stale, and cannot be invalidated"));
        }
        mr.valid = false;
        Ok(())
    }
}

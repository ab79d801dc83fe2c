//! Memory regions: registering them, and checking every access against them.

use erdma::abi::command::{MrHighBits, MrIdentity, MrType, RegisterMr};
use erdma::abi::limits::{
    MAX_FAST_REGISTER_PAGES, MAX_INLINE_PAGES, MAX_MR_PAGE_SHIFT, MAX_PDS, MIN_PAGE_SHIFT,
};
use erdma::abi::work::{RegisterWqe, Rights, Sge, Stag};

use super::Device;
use super::ring::{MTT_ENTRY_SIZE, join, table_entry};
use crate::memory::{Extent, Memory};
use crate::violation::{Breach, Checked, Rule, breach, require};

/// Its index is beyond every MR's.
pub(super) const LOCAL_DMA_KEY: u32 = 0x0fff_ff5a;
const LOG_MAX_SIZE: u8 = 31;
const LOG_MAX_SIZE_MULTI_LEVEL: u8 = 40;
/// The width of the page count in a REG_MR command, below its high bits.
const LOW_COUNT_BITS: u32 = 20;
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

/// A page table in the driver's memory.
#[derive(Clone, Copy)]
struct Mtt {
    top: u64,
    levels: u32,
    /// The log2 of the entries in each table below the top.
    log_fanout: u32,
}

impl Mtt {
    fn page(self, memory: &Memory, index: u64) -> Checked<u64> {
        let below = |level: u32| index >> (level * self.log_fanout);
        let top = table_entry(memory, self.top, below(self.levels - 1))?;
        (0..self.levels - 1).rev().try_fold(top, |table, level| {
            table_entry(memory, table, below(level) & ((1 << self.log_fanout) - 1))
        })
    }
}

pub(super) struct Mr {
    kind: MrType,
    valid: bool,
    key: u8,
    pd: u32,
    rights: Rights,
    start: u64,
    length: u64,
    page_shift: u8,
    /// The shift for a fast registration that brings none of its own.
    default_page_shift: u8,
    /// The pages listed or, for a fast-register MR, the most that it can take.
    page_count: u64,
    /// A normal MR's is read at each access, a fast-register MR's at each registration.
    mtt: Option<Mtt>,
    /// Inline pages, or those of the last fast registration.
    pages: Vec<u64>,
}

impl Mr {
    fn page(&self, memory: &Memory, index: u64) -> Checked<u64> {
        match self.mtt {
            Some(mtt) if self.kind == MrType::Normal => mtt.page(memory, index),
            _ => Ok(self.pages[index as usize]),
        }
    }

    /// Appends the bus addresses of a range that lies within the region.
    fn translate(&self, memory: &Memory, sge: Sge, out: &mut Vec<Extent>) -> Checked {
        let page_size = 1u64 << self.page_shift;
        let mut offset = self.start % page_size + (sge.address - self.start);
        let end = offset + u64::from(sge.length);
        while offset < end {
            let within = offset % page_size;
            let len = (page_size - within).min(end - offset);
            let bus = self
                .page(memory, offset >> self.page_shift)?
                .wrapping_add(within);
            match out.last_mut() {
                Some(last) if last.bus.checked_add(last.len as u64) == Some(bus) => {
                    last.len += len as usize;
                }
                _ => out.push(Extent {
                    bus,
                    len: len as usize,
                }),
            }
            offset += len;
        }
        Ok(())
    }

    /// Checks that the first and the last entry of the region's table can be read.
    fn check_mtt(&self, memory: &Memory) -> Checked {
        let Some(mtt) = self.mtt else { return Ok(()) };
        mtt.page(memory, 0)?;
        mtt.page(memory, self.page_count.saturating_sub(1))
            .map(drop)
    }
}

/// Checks that `count` pages hold `length` bytes from `start`, and blames `rule` if not.
fn check_cover(rule: Rule, start: u64, length: u64, page_shift: u8, count: u64) -> Checked {
    let detail = if !(MIN_PAGE_SHIFT..=MAX_MR_PAGE_SHIFT).contains(&page_shift) {
        format!("pages cannot be 2^{page_shift} bytes")
    } else if start.checked_add(length.saturating_sub(1)).is_none() {
        format!("{length} bytes from {start:#x} wrap around")
    } else if length > 0 && (start % (1 << page_shift) + length).div_ceil(1 << page_shift) > count {
        format!("{count} pages of 2^{page_shift} do not hold {length} bytes from {start:#x}")
    } else {
        return Ok(());
    };
    Err(Breach { rule, detail })
}

impl Device {
    pub(super) fn log_max_mr_size(&self) -> u8 {
        if self.settings.multi_level_mtt {
            LOG_MAX_SIZE_MULTI_LEVEL
        } else {
            LOG_MAX_SIZE
        }
    }

    pub(super) fn register_mr(&mut self, command: RegisterMr) -> Checked {
        let RegisterMr {
            identity, access, ..
        } = command;
        require!(
            access.pd() < MAX_PDS,
            Number,
            "there is no PD {}",
            access.pd()
        );
        let Some(kind) = MrType::from_code(access.kind()) else {
            return Err(breach!(Command, "no MR has type {}", access.kind()));
        };
        let mut mr = Mr {
            kind,
            // Linux leaves the bit clear for a DMA MR, and uses it at once.
            valid: identity.valid() || kind == MrType::Dma,
            key: identity.key(),
            pd: access.pd(),
            rights: Rights::from_bits_truncate(access.rights()),
            start: 0,
            length: 0,
            page_shift: command.mtt.page_shift(),
            default_page_shift: command.mtt.page_shift(),
            page_count: command.mtt.page_count().into(),
            mtt: None,
            pages: Vec::new(),
        };
        match kind {
            MrType::Dma => {}
            MrType::Normal => self.describe_normal(&mut mr, &command)?,
            MrType::FastRegister => describe_fast(&mut mr, &command)?,
        }
        require!(
            mr.mtt.is_none_or(|mtt| mtt.top != 0),
            Command,
            "the MTT is at address 0"
        );
        mr.check_mtt(&self.memory)?;
        self.mrs.insert(identity.index(), mr)
    }

    fn describe_normal(&self, mr: &mut Mr, command: &RegisterMr) -> Checked {
        let (version, levels) = (command.identity.version(), u32::from(command.mtt.level()));
        let (high, table_shift) = match (version, levels) {
            (0, 0 | 1) => (MrHighBits::new(), 0),
            (1, 1..) if self.settings.multi_level_mtt => {
                (command.pages[1].into(), command.mtt.table_page_shift())
            }
            _ => {
                return Err(breach!(
                    Command,
                    "no version {version} MTT has {levels} levels"
                ));
            }
        };
        (mr.start, mr.length) = (command.start, join(command.length, high.length()));
        mr.page_count |= u64::from(high.page_count()) << LOW_COUNT_BITS;
        let (length, count) = (mr.length, mr.page_count);
        require!(
            length <= 1 << self.log_max_mr_size(),
            Command,
            "{length} bytes are too many"
        );
        check_cover(Rule::Command, mr.start, length, mr.page_shift, count)?;
        let log_fanout = u32::from(table_shift + MIN_PAGE_SHIFT) - MTT_ENTRY_SIZE.ilog2();
        let most = match levels {
            0 => MAX_INLINE_PAGES as u64,
            1 => u64::MAX,
            _ => 1 << (levels * log_fanout),
        };
        require!(
            count <= most,
            Command,
            "an MTT of level {levels} cannot list {count} pages"
        );
        match levels {
            0 => mr.pages.extend(command.pages),
            _ => {
                mr.mtt = Some(Mtt {
                    top: command.pages[0],
                    levels,
                    log_fanout,
                })
            }
        }
        Ok(())
    }

    /// Linux may send a stale key here, so only the index counts.
    pub(super) fn deregister_mr(&mut self, identity: MrIdentity) -> Checked {
        let index = identity.index();
        let intact = self.mrs.remove(index)?.check_mtt(&self.memory);
        self.note(intact.map_err(|breach| breach.on(format_args!("deregistering MR {index}"))));
        Ok(())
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

fn describe_fast(mr: &mut Mr, command: &RegisterMr) -> Checked {
    let count = mr.page_count;
    require!(
        !mr.valid && command.mtt.level() == 1 && command.identity.version() == 0,
        Command,
        "a fast-register MR starts invalid, with an MTT of one level"
    );
    let fits = (1..=MAX_FAST_REGISTER_PAGES as u64).contains(&count);
    require!(
        fits,
        Command,
        "a fast-register MR cannot take {count} pages"
    );
    mr.mtt = Some(Mtt {
        top: command.pages[0],
        levels: 1,
        log_fanout: 0,
    });
    check_cover(Rule::Command, 0, 0, mr.page_shift, count)
}

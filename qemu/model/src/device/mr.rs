//! Memory regions and their page tables, as commands create them.

use erdma::abi::command::{MrHighBits, MrIdentity, MrType, RegisterMr};
use erdma::abi::limits::{
    MAX_FAST_REGISTER_PAGES, MAX_INLINE_PAGES, MAX_MR_PAGE_SHIFT, MAX_PDS, MIN_PAGE_SHIFT,
};
use erdma::abi::work::{Rights, Sge};

use super::Device;
use super::ring::{MTT_ENTRY_SIZE, is_page, join, table_entry};
use crate::memory::{Extent, Memory};
use crate::violation::{Breach, Checked, Rule, breach, require};

const LOG_MAX_SIZE: u8 = 31;
const LOG_MAX_SIZE_MULTI_LEVEL: u8 = 40;
/// The width of the page count in a REG_MR command, below its high bits.
const LOW_COUNT_BITS: u32 = 20;

/// A page table in the driver's memory.
#[derive(Clone, Copy)]
pub(super) struct Mtt {
    top: u64,
    levels: u32,
    /// The log2 of the entries in each table below the top.
    log_fanout: u32,
}

impl Mtt {
    pub fn page(self, memory: &Memory, index: u64) -> Checked<u64> {
        let below = |level: u32| index >> (level * self.log_fanout);
        let top = table_entry(memory, self.top, below(self.levels - 1))?;
        (0..self.levels - 1).rev().try_fold(top, |table, level| {
            table_entry(memory, table, below(level) & ((1 << self.log_fanout) - 1))
        })
    }
}

pub(super) struct Mr {
    pub kind: MrType,
    pub valid: bool,
    pub key: u8,
    pub pd: u32,
    pub rights: Rights,
    pub start: u64,
    pub length: u64,
    pub page_shift: u8,
    /// The shift for a fast registration that brings none of its own.
    pub default_page_shift: u8,
    /// The pages listed or, for a fast-register MR, the most that it can take.
    pub page_count: u64,
    /// A normal MR's is read at each access, a fast-register MR's at each registration.
    pub mtt: Option<Mtt>,
    /// Inline pages, or those of the last fast registration.
    pub pages: Vec<u64>,
}

impl Mr {
    fn page(&self, memory: &Memory, index: u64) -> Checked<u64> {
        let page = match self.mtt {
            Some(mtt) if self.kind == MrType::Normal => mtt.page(memory, index)?,
            _ => self.pages[index as usize],
        };
        require!(
            is_page(page),
            Dma,
            "page {index} of an MR cannot be at {page:#x}"
        );
        Ok(page)
    }

    /// Appends the bus addresses of a range that lies within the region.
    pub fn translate(&self, memory: &Memory, sge: Sge, out: &mut Vec<Extent>) -> Checked {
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
pub(super) fn check_cover(
    rule: Rule,
    start: u64,
    length: u64,
    page_shift: u8,
    count: u64,
) -> Checked {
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

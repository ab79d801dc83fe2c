//! Which parts of BAR 0 ring which queues, extended doorbell pages included.

use std::collections::BTreeSet;

use erdma::abi::command::{self, ConfigureDevice, DoorbellCommand, DoorbellKinds};
use erdma::abi::doorbell::{CQ_SPACE, RQ_SPACE, SQ_SPACE};
use erdma::abi::limits::MIN_PAGE_SHIFT;
use erdma::abi::register;

use crate::violation::{Checked, breach, require};

/// Extended pages follow the fixed part of the BAR.
pub(crate) const BAR0_SIZE: usize = 4 << 20;
const MAX_PAGE_SHIFT: u8 = 16;

/// The pages of a set, in order, by what is rung in them.
const SET: [Queue; 3] = [Queue::Send, Queue::Receive, Queue::Completion];
// Linux names the last two the other way round in every command, and the model follows it.
const NAMED_CQ: u16 = 1;
const NAMED_RQ: u16 = 2;

#[derive(Clone, Copy)]
pub(super) enum Queue {
    Send,
    Receive,
    Completion,
}

/// Whose doorbells these are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Owner {
    Shared,
    /// The set that starts at this page.
    Set(u16),
}

#[derive(Default)]
pub(super) struct DoorbellPages {
    /// Set once the driver has turned extended doorbells on.
    page_shift: Option<u8>,
    /// The first page of each allocated set.
    sets: BTreeSet<u16>,
}

impl DoorbellPages {
    pub fn sets_in_use(&self) -> usize {
        self.sets.len()
    }

    pub fn configure(&mut self, command: ConfigureDevice) -> Checked {
        let shift = command.page_shift();
        require!(self.sets.is_empty(), Command, "doorbell pages are in use");
        require!(
            !command.enable() || (MIN_PAGE_SHIFT..=MAX_PAGE_SHIFT).contains(&shift),
            Command,
            "doorbell pages cannot be 2^{shift} bytes"
        );
        self.page_shift = command.enable().then_some(shift);
        Ok(())
    }

    /// `None` when the BAR is full, which is nobody's fault.
    pub fn allocate(&mut self, command: DoorbellCommand) -> Checked<Option<u64>> {
        check_kinds(command)?;
        let shift = self
            .page_shift
            .ok_or_else(|| breach!(Command, "CONF_DEVICE must come first"))?;
        let page = |offset: usize| (offset >> shift) as u16;
        let mut starts = (page(register::BAR0_SIZE)..page(BAR0_SIZE) - NAMED_RQ).step_by(SET.len());
        Ok(starts.find(|&first| self.sets.insert(first)).map(|first| {
            let pages = command::DoorbellPages::new().with_sq(first);
            pages
                .with_cq(first + NAMED_CQ)
                .with_rq(first + NAMED_RQ)
                .into_bits()
        }))
    }

    /// The set that a FREE_DB command names.
    pub fn named_by(&self, command: DoorbellCommand) -> Checked<Owner> {
        check_kinds(command)?;
        self.owner(&[
            (command.sq, 0),
            (command.cq, NAMED_CQ),
            (command.rq, NAMED_RQ),
        ])
    }

    pub fn free(&mut self, owner: Owner) {
        self.sets.retain(|&first| Owner::Set(first) != owner);
    }

    pub fn owner_for_cq(&self, page: u16) -> Checked<Owner> {
        self.owner(&[(page, NAMED_CQ)])
    }

    pub fn owner_for_qp(&self, sq_page: u16, rq_page: u16) -> Checked<Owner> {
        self.owner(&[(sq_page, 0), (rq_page, NAMED_RQ)])
    }

    /// The one set that has each page at its given place.
    fn owner(&self, pages: &[(u16, u16)]) -> Checked<Owner> {
        let first = pages[0].0.wrapping_sub(pages[0].1);
        for &(page, place) in pages {
            let belongs = self.sets.contains(&first) && page == first + place;
            require!(
                belongs,
                Number,
                "doorbell page {page} is not allocated for that use"
            );
        }
        Ok(Owner::Set(first))
    }

    pub fn decode(&self, offset: usize) -> Option<(Queue, Owner)> {
        let shared = [SQ_SPACE, RQ_SPACE, CQ_SPACE]
            .iter()
            .position(|it| it.contains(&offset));
        if let Some(kind) = shared {
            return Some((SET[kind], Owner::Shared));
        }
        let page = u16::try_from(offset >> self.page_shift?).ok()?;
        let &first = self.sets.range(..=page).next_back()?;
        Some((*SET.get(usize::from(page - first))?, Owner::Set(first)))
    }
}

fn check_kinds(DoorbellCommand { kinds, .. }: DoorbellCommand) -> Checked {
    let all = DoorbellKinds::from_bits_truncate(kinds).is_all();
    require!(
        all,
        Command,
        "doorbell pages come in sets of three, not as {kinds:#b}"
    );
    Ok(())
}

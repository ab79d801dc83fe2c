//! The record of a volume's writes, which is all that cores share about it.

use alloc::sync::Arc;
use core::ops::Range;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Acquire, Release};

use spin::mutex::SpinMutex;

use super::cache::Unflushed;
use super::claims::{ClaimId, Claims, Turn};

pub(crate) struct Writes {
    pub claims: Claims,
    pub unflushed: Unflushed,
}

pub(crate) struct SharedWrites {
    has_claims: AtomicBool,
    writes: SpinMutex<Writes>,
}

/// One core's access to the record.
pub(crate) enum WritesHandle {
    /// With one polling core there is nothing to lock.
    Own(Writes),
    Shared(Arc<SharedWrites>),
}

impl Writes {
    pub fn new(block_shift: u8) -> Self {
        Self {
            claims: Claims::new(block_shift),
            unflushed: Unflushed::default(),
        }
    }
}

impl SharedWrites {
    pub fn new(block_shift: u8) -> Arc<Self> {
        Arc::new(Self {
            has_claims: AtomicBool::new(false),
            writes: SpinMutex::new(Writes::new(block_shift)),
        })
    }
}

impl WritesHandle {
    #[inline(always)]
    pub fn has_claims(&self) -> bool {
        match self {
            Self::Own(writes) => writes.claims.len() > 0,
            Self::Shared(shared) => shared.has_claims.load(Acquire),
        }
    }

    /// Asks for the next piece of `claim`. Without one, the host's `target` is claimed first.
    #[inline(never)]
    pub fn take_turn(
        &mut self,
        claim: Option<ClaimId>,
        (host, target): (u64, Option<Range<u64>>),
        most_blocks: u32,
    ) -> (Option<ClaimId>, Turn) {
        self.with(
            #[inline(always)]
            |Writes { claims, .. }| {
                let claim = claim.or_else(|| claims.add(host, target?));
                (
                    claim,
                    claim.map_or(Turn::Lost, |it| claims.begin(it, most_blocks)),
                )
            },
        )
    }

    /// Ends the running piece, whose host and count of losses are given if it may be only
    /// `cached`. After the last piece the claim is gone, and this tells whether it was overtaken.
    #[inline(never)]
    pub fn end_piece(
        &mut self,
        claim: ClaimId,
        blocks: u32,
        have_landed: bool,
        cached: Option<(u64, u32)>,
    ) -> Option<bool> {
        self.with(
            #[inline(always)]
            |Writes { claims, unflushed }| {
                if let Some((host, losses)) = cached {
                    unflushed.note(host, losses);
                }
                claims
                    .end(claim, blocks, have_landed)
                    .then(|| claims.remove(claim))
            },
        )
    }

    /// Returns whether a later write took any of its blocks.
    #[inline(never)]
    pub fn remove_claim(&mut self, claim: ClaimId) -> bool {
        self.with(|it| it.claims.remove(claim))
    }

    #[inline(always)]
    pub fn with<T>(&mut self, action: impl FnOnce(&mut Writes) -> T) -> T {
        let mut locked = None;
        let writes = match self {
            Self::Own(writes) => writes,
            Self::Shared(shared) => {
                &mut *locked.insert((shared.writes.lock(), &shared.has_claims)).0
            }
        };
        let result = action(writes);
        if let Some((writes, has_claims)) = locked {
            has_claims.store(writes.claims.len() > 0, Release);
        }
        result
    }
}

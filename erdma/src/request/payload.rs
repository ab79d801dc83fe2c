//! The bytes of a send or a write, as they go into a WQE.

use super::header;
use crate::abi::limits::{MAX_INLINE_BYTES, MAX_SEND_SGES};
use crate::abi::work::{Opcode, WqeHeader};
use crate::{Error, Result, Sge};
use zerocopy::transmute;

/// Half a WQEBB: an SGE, or as many inline bytes.
pub(super) type Half = [u64; 2];
const HALF_SIZE: usize = size_of::<Half>();

/// The bytes of a send or a write. An `&Sge`, or a slice or array of them, converts to this.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Payload<'a> {
    /// Up to [`MAX_INLINE_BYTES`](crate::MAX_INLINE_BYTES), copied when the request is posted.
    Inline(&'a [u8]),
    /// Up to [`MAX_SGES`](crate::MAX_SGES) ranges, which the adapter reads when the request runs.
    Gather(&'a [Sge<'a>]),
}

impl<'a> From<&'a [Sge<'a>]> for Payload<'a> {
    #[inline]
    fn from(sges: &'a [Sge<'a>]) -> Self {
        Self::Gather(sges)
    }
}

impl<'a, const N: usize> From<&'a [Sge<'a>; N]> for Payload<'a> {
    #[inline]
    fn from(sges: &'a [Sge<'a>; N]) -> Self {
        Self::Gather(sges)
    }
}

impl<'a> From<&'a Sge<'a>> for Payload<'a> {
    #[inline]
    fn from(sge: &'a Sge<'a>) -> Self {
        Self::Gather(core::slice::from_ref(sge))
    }
}

impl Payload<'_> {
    #[inline(always)]
    pub(super) fn length(self) -> u64 {
        match self {
            Self::Inline(bytes) => bytes.len() as u64,
            Self::Gather(sges) => sges.iter().map(|sge| u64::from(sge.length())).sum(),
        }
    }

    #[inline(always)]
    pub(super) fn check(self) -> Result<()> {
        match self {
            Self::Inline(bytes) => {
                Error::check_limit("inline bytes", bytes.len(), MAX_INLINE_BYTES)
            }
            Self::Gather(sges) => {
                Error::check_limit("SGEs", sges.len(), MAX_SEND_SGES)?;
                let length = usize::try_from(self.length()).unwrap_or(usize::MAX);
                Error::check_limit("bytes in a request", length, u32::MAX as usize)
            }
        }
    }

    #[inline(always)]
    pub(super) fn header(self, opcode: Opcode) -> WqeHeader {
        let (inline, count) = match self {
            Self::Inline(bytes) => (true, bytes.len()),
            Self::Gather(sges) => (false, sges.len()),
        };
        header(opcode).with_inline(inline).with_count(count as u8)
    }

    #[inline(always)]
    pub(super) fn halves(self) -> usize {
        match self {
            Self::Inline(bytes) => bytes.len().div_ceil(HALF_SIZE),
            Self::Gather(sges) => sges.len(),
        }
    }

    /// Zero past the end.
    #[inline(always)]
    pub(super) fn half(self, index: usize) -> Half {
        match self {
            Self::Gather(sges) => sges.get(index).map_or([0; 2], |sge| transmute!(sge.raw)),
            Self::Inline(bytes) => {
                let rest = bytes.get(index * HALF_SIZE..).unwrap_or_default();
                let half: [u8; HALF_SIZE] = rest.first_chunk().copied().unwrap_or_else(|| {
                    let mut padded = [0; HALF_SIZE];
                    padded[..rest.len()].copy_from_slice(rest);
                    padded
                });
                transmute!(half)
            }
        }
    }
}

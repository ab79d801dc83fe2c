//! The bytes of a send or a write, as they go into a WQE.

use super::header;
use crate::abi::limits::{MAX_INLINE_BYTES, MAX_SEND_SGES};
use crate::abi::work::{Opcode, WqeHeader};
use crate::{Error, LeasedBytes, Result, Sge};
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
    /// As `Inline`, with the bytes of several pieces, one after another.
    InlinePieces(&'a [&'a [u8]]),
    /// Bytes of a [`Pool`](crate::Pool), which the adapter reads when the request runs.
    Leased(&'a LeasedBytes<'a>),
}

impl<'a> From<&'a LeasedBytes<'a>> for Payload<'a> {
    #[inline]
    fn from(bytes: &'a LeasedBytes<'a>) -> Self {
        Self::Leased(bytes)
    }
}

/// The two forms that a WQE has for its bytes.
#[derive(Clone, Copy)]
enum Form<'a> {
    /// With their number.
    Inline(usize),
    Sges(&'a [Sge<'a>]),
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

impl<'a> Payload<'a> {
    #[inline(always)]
    fn form(self) -> Form<'a> {
        match self {
            Self::Inline(bytes) => Form::Inline(bytes.len()),
            Self::InlinePieces(pieces) => {
                let lengths = pieces.iter().map(|piece| piece.len());
                Form::Inline(lengths.fold(0, usize::saturating_add))
            }
            Self::Gather(sges) => Form::Sges(sges),
            Self::Leased(bytes) => Form::Sges(bytes.sges()),
        }
    }

    #[inline(always)]
    pub(super) fn length(self) -> u64 {
        match self.form() {
            Form::Inline(length) => length as u64,
            Form::Sges(sges) => sges.iter().map(|sge| u64::from(sge.length())).sum(),
        }
    }

    #[inline(always)]
    pub(super) fn check(self) -> Result<()> {
        match self.form() {
            Form::Inline(length) => Error::check_limit("inline bytes", length, MAX_INLINE_BYTES),
            Form::Sges(sges) => {
                Error::check_limit("SGEs", sges.len(), MAX_SEND_SGES)?;
                let length = usize::try_from(self.length()).unwrap_or(usize::MAX);
                Error::check_limit("bytes in a request", length, u32::MAX as usize)
            }
        }
    }

    #[inline(always)]
    pub(super) fn header(self, opcode: Opcode) -> WqeHeader {
        let (inline, count) = match self.form() {
            Form::Inline(length) => (true, length),
            Form::Sges(sges) => (false, sges.len()),
        };
        header(opcode).with_inline(inline).with_count(count as u8)
    }

    #[inline(always)]
    pub(super) fn halves(self) -> usize {
        match self.form() {
            Form::Inline(length) => length.div_ceil(HALF_SIZE),
            Form::Sges(sges) => sges.len(),
        }
    }

    /// Zero past the end.
    #[inline(always)]
    pub(super) fn half(self, index: usize) -> Half {
        match self {
            Self::Gather(sges) => half_of_sges(sges, index),
            Self::Leased(bytes) => half_of_sges(bytes.sges(), index),
            Self::InlinePieces(pieces) => half_of_pieces(pieces, index),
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

#[inline(always)]
fn half_of_sges(sges: &[Sge<'_>], index: usize) -> Half {
    sges.get(index).map_or([0; 2], |sge| transmute!(sge.raw))
}

fn half_of_pieces(pieces: &[&[u8]], index: usize) -> Half {
    let mut half = [0; HALF_SIZE];
    let bytes = pieces.iter().copied().flatten().skip(index * HALF_SIZE);
    half.iter_mut()
        .zip(bytes)
        .for_each(|(to, from)| *to = *from);
    transmute!(half)
}

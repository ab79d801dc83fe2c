//! Block contents that say where they came from, so that a wrong one explains itself.

use std::fmt;

/// Each eight bytes of a block hold its stamp, and their own index in these bits.
const INDEX_SHIFT: u32 = 32;
const INDEX_MASK: u64 = 0xfff << INDEX_SHIFT;

/// The namespace and block that some data was first written to, and the number of that write.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Stamp(u64);

impl Stamp {
    pub const ZEROES: Self = Self(0);

    pub fn new(namespace: u32, block: u64, write: u32) -> Self {
        Self(u64::from(namespace) << 56 | block << 44 | u64::from(write))
    }

    /// The namespace and the block.
    pub fn place(self) -> (u32, u64) {
        ((self.0 >> 56) as u32, self.0 >> 44 & 0xfff)
    }

    fn words(self) -> impl Iterator<Item = [u8; 8]> {
        let step = u64::from(self != Self::ZEROES) << INDEX_SHIFT;
        (0..).map(move |index: u64| (self.0 | index.wrapping_mul(step)).to_le_bytes())
    }

    pub fn fill(self, block: &mut [u8]) {
        for (to, word) in block.as_chunks_mut().0.iter_mut().zip(self.words()) {
            *to = word;
        }
    }
}

impl fmt::Debug for Stamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ((namespace, block), write) = (self.place(), self.0 as u32);
        match *self {
            Self::ZEROES => write!(f, "zeroes"),
            _ => write!(f, "write {write} to {namespace}:{block}"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    Whole(Stamp),
    /// It starts as one, and goes on as another.
    Mixed(Stamp, Stamp),
    /// Bytes that no host wrote, from this word on.
    Junk(u64),
}

impl Content {
    pub const ZEROES: Self = Self::Whole(Stamp::ZEROES);

    pub fn of(block: &[u8]) -> Self {
        let words = block.as_chunks::<8>().0;
        let stamp_at = |index: usize| {
            let word = u64::from_le_bytes(words[index]);
            let in_place = word == 0 || word & INDEX_MASK == (index as u64) << INDEX_SHIFT;
            in_place.then_some(Stamp(word & !INDEX_MASK)).ok_or(word)
        };
        let content = stamp_at(0).and_then(|first| {
            match words.iter().zip(first.words()).position(|(a, b)| *a != b) {
                None => Ok(Self::Whole(first)),
                Some(index) => Ok(Self::Mixed(first, stamp_at(index)?)),
            }
        });
        content.unwrap_or_else(Self::Junk)
    }

    pub fn fill(self, block: &mut [u8]) {
        match self {
            Self::Whole(Stamp::ZEROES) => block.fill(0),
            Self::Whole(stamp) => stamp.fill(block),
            Self::Mixed(first, second) => {
                let half = block.len() / 2;
                second.fill(block);
                first.fill(&mut block[..half]);
            }
            Self::Junk(word) => block.as_chunks_mut().0.fill(word.to_le_bytes()),
        }
    }
}

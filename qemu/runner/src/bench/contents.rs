//! What a namespace must hold, so that every byte read can be checked.

use std::ops::Range;

use anyhow::{Result, ensure};

pub(super) const PAGE: usize = 4096;
pub(super) const NAMESPACE_BYTES: usize = 64 << 20;
pub(super) const PAGES: usize = NAMESPACE_BYTES / PAGE;

const WORD: usize = size_of::<u64>();
/// Odd, so that different words stay different.
const SCRAMBLE: u64 = 0x9e37_79b9_7f4a_7c15;

/// Each word depends on its namespace, its place, and the edition of its page.
pub(super) struct Contents {
    pub(super) namespace: u32,
    editions: Vec<u8>,
    /// What writes now carry. Writes that overlap agree, so their order does not matter.
    edition: u8,
}

impl Contents {
    pub(super) fn new(namespace: u32) -> Self {
        Self {
            namespace,
            editions: vec![0; PAGES],
            edition: 0,
        }
    }

    /// Makes later writes differ from all earlier ones, so that a lost one shows.
    pub(super) fn next_edition(&mut self) {
        self.edition += 1;
    }

    /// The data for a write, which reads must find from now on.
    pub(super) fn rewrite(&mut self, pages: Range<usize>) -> Vec<u8> {
        self.editions[pages.clone()].fill(self.edition);
        self.expected(pages)
    }

    pub(super) fn expected(&self, pages: Range<usize>) -> Vec<u8> {
        let mut data = vec![0; pages.len() * PAGE];
        for (page, bytes) in pages.zip(data.chunks_mut(PAGE)) {
            let words = bytes.as_chunks_mut().0.iter_mut();
            (words.zip(self.words(page))).for_each(|(to, word)| *to = word.to_le_bytes());
        }
        data
    }

    pub(super) fn check(&self, first_page: usize, data: &[u8]) -> Result<()> {
        for (page, bytes) in (first_page..).zip(data.chunks(PAGE)) {
            let found = bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes);
            let pairs = found.zip(self.words(page));
            ensure!(
                pairs.fold(0, |wrong, (found, word)| wrong | found ^ word) == 0,
                "namespace {} gave wrong data in the 4 KiB at byte {}",
                self.namespace,
                page * PAGE
            );
        }
        Ok(())
    }

    fn words(&self, page: usize) -> impl Iterator<Item = u64> {
        let origin = u64::from(self.namespace) << 48 | u64::from(self.editions[page]) << 40;
        let first = origin | (page * PAGE / WORD) as u64;
        (first..first + (PAGE / WORD) as u64).map(|word| word.wrapping_mul(SCRAMBLE))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damaged_misplaced_and_stale_data_fail_the_check() {
        let mut contents = Contents::new(1);
        let data = contents.rewrite(5..7);
        contents.check(5, &data).unwrap();
        for byte in [0, PAGE - 1, PAGE, 2 * PAGE - 1] {
            let mut damaged = data.clone();
            damaged[byte] ^= 1;
            assert!(contents.check(5, &damaged).is_err(), "{byte}");
        }
        assert!(contents.check(6, &data).is_err());
        assert!(Contents::new(2).check(5, &data).is_err());

        contents.next_edition();
        let newer = contents.rewrite(6..7);
        contents.check(5, &data[..PAGE]).unwrap();
        contents.check(6, &newer).unwrap();
        assert!(contents.check(5, &data).is_err());
    }
}

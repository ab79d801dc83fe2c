//! What a namespace must hold, so that every byte read can be checked.

use anyhow::{Result, ensure};

pub(super) const PAGE: usize = 4096;
pub(crate) const NAMESPACE_BYTES: usize = 64 << 20;
pub(super) const PAGES: usize = NAMESPACE_BYTES / PAGE;

const WORD: usize = size_of::<u64>();
/// Odd, so that different words stay different.
const SCRAMBLE: u64 = 0x9e37_79b9_7f4a_7c15;
/// What tells the words of a page apart.
static PATTERN: [u64; PAGE / WORD] = {
    let (mut words, mut at) = ([0; _], 0);
    while at < words.len() {
        words[at] = (at as u64).wrapping_mul(SCRAMBLE);
        at += 1;
    }
    words
};

pub(super) type Page = [u8; PAGE];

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
    pub(super) fn rewrite(&mut self, page: usize, bytes: &mut Page) {
        self.editions[page] = self.edition;
        self.expected(page, bytes);
    }

    pub(super) fn expected(&self, page: usize, bytes: &mut Page) {
        let stamp = self.stamp(page);
        for (to, word) in bytes.as_chunks_mut().0.iter_mut().zip(&PATTERN) {
            *to = (word ^ stamp).to_le_bytes();
        }
    }

    pub(super) fn check(&self, page: usize, bytes: &Page) -> Result<()> {
        let stamp = self.stamp(page);
        let found = bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes);
        let pairs = found.zip(&PATTERN);
        ensure!(
            pairs.fold(0, |wrong, (found, word)| wrong | found ^ word ^ stamp) == 0,
            "namespace {} gave wrong data in the 4 KiB at byte {}",
            self.namespace,
            page * PAGE
        );
        Ok(())
    }

    fn stamp(&self, page: usize) -> u64 {
        let origin = u64::from(self.namespace) << 48 | u64::from(self.editions[page]) << 40;
        (origin | (page * PAGE) as u64).wrapping_mul(SCRAMBLE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damaged_misplaced_and_stale_data_fail_the_check() {
        let (mut contents, mut data) = (Contents::new(1), [0; PAGE]);
        contents.rewrite(5, &mut data);
        contents.check(5, &data).unwrap();
        for byte in 0..PAGE {
            let mut damaged = data;
            damaged[byte] ^= 1 << (byte % 8);
            assert!(contents.check(5, &damaged).is_err(), "{byte}");
        }
        let mut shifted = data;
        shifted.rotate_left(512);
        assert!(contents.check(5, &shifted).is_err());
        assert!(contents.check(6, &data).is_err());
        assert!(Contents::new(2).check(5, &data).is_err());

        let mut newer = [0; PAGE];
        contents.next_edition();
        contents.rewrite(6, &mut newer);
        contents.check(5, &data).unwrap();
        contents.rewrite(5, &mut newer);
        contents.check(5, &newer).unwrap();
        assert!(contents.check(5, &data).is_err());
    }
}

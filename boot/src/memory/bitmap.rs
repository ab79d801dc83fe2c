//! The frame allocator's logic: first fit over one bit for each frame.
//!
//! A second level has one bit for each word of the first, so a search passes 16 MiB of used
//! memory with each word that it reads.

use core::ops::Range;

const BITS: usize = u64::BITS as usize;

pub(super) struct Bitmap<'a> {
    /// A bit is set if its frame is free.
    frames: &'a mut [u64],
    /// A bit is set if its word of `frames` is not zero.
    summary: &'a mut [u64],
    /// No frame below this one is free.
    lowest: usize,
    free: usize,
}

impl<'a> Bitmap<'a> {
    /// The words of storage that a bitmap of `frames` frames needs.
    pub fn words_for(frames: usize) -> usize {
        frames.div_ceil(BITS) + frames.div_ceil(BITS * BITS)
    }

    /// A bitmap in which no frame is free.
    pub fn new(storage: &'a mut [u64], frames: usize) -> Self {
        storage.fill(0);
        let (frames, summary) = storage.split_at_mut(frames.div_ceil(BITS));
        Self {
            frames,
            summary,
            lowest: 0,
            free: 0,
        }
    }

    pub fn free(&self) -> usize {
        self.free
    }

    /// Takes the lowest run of `count` free frames, and returns its first.
    pub fn allocate(&mut self, count: usize) -> Option<usize> {
        if count == 0 || count > self.free {
            return None;
        }
        self.lowest = self.next_free(self.lowest)?;
        let mut first = self.lowest;
        while let Some(used) = self.first_used(first..first + count) {
            first = self.next_free(used)?;
        }
        for (word, mask) in masks(first..first + count) {
            self.store(word, self.frames[word] & !mask);
        }
        self.free -= count;
        Some(first)
    }

    /// Marks frames as free.
    ///
    /// # Panics
    ///
    /// If one of them is free already.
    pub fn release(&mut self, run: Range<usize>) {
        for (word, mask) in masks(run.clone()) {
            assert!(self.frames[word] & mask == 0, "a frame was freed twice");
            self.store(word, self.frames[word] | mask);
        }
        self.lowest = self.lowest.min(run.start);
        self.free += run.len();
    }

    fn store(&mut self, word: usize, bits: u64) {
        self.frames[word] = bits;
        let summary = &mut self.summary[word / BITS];
        *summary = *summary & !(1 << (word % BITS)) | u64::from(bits != 0) << (word % BITS);
    }

    fn next_free(&self, from: usize) -> Option<usize> {
        let word = from / BITS;
        first_set(self.frames.get(..=word)?, from).or_else(|| {
            let next_word = first_set(self.summary, word + 1)?;
            first_set(self.frames, next_word * BITS)
        })
    }

    /// Frames past the end count as used.
    fn first_used(&self, run: Range<usize>) -> Option<usize> {
        masks(run).find_map(|(word, mask)| {
            let used = !self.frames.get(word).unwrap_or(&0) & mask;
            (used != 0).then(|| word * BITS + used.trailing_zeros() as usize)
        })
    }
}

/// The first set bit at or after `from`.
fn first_set(words: &[u64], from: usize) -> Option<usize> {
    masks(from..words.len() * BITS).find_map(|(word, mask)| {
        let set = words[word] & mask;
        (set != 0).then(|| word * BITS + set.trailing_zeros() as usize)
    })
}

/// Each word that `bits` touches, with a mask of its share.
fn masks(bits: Range<usize>) -> impl Iterator<Item = (usize, u64)> {
    (bits.start / BITS..bits.end.div_ceil(BITS)).map(move |word| {
        let below = bits.start.saturating_sub(word * BITS);
        let above = ((word + 1) * BITS).saturating_sub(bits.end);
        (word, (u64::MAX << below) & (u64::MAX >> above))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bitmap(frames: usize) -> Bitmap<'static> {
        Bitmap::new(vec![u64::MAX; Bitmap::words_for(frames)].leak(), frames)
    }

    fn first_fit(free: &[bool], count: usize) -> Option<usize> {
        let mut run = 0;
        let last = free.iter().position(|&is_free| {
            run = if is_free { run + 1 } else { 0 };
            run == count
        })?;
        Some(last + 1 - count)
    }

    #[test]
    fn agrees_with_first_fit_over_a_flag_for_each_frame() {
        for seed in 0..40 {
            let mut random = fastrand::Rng::with_seed(seed);
            let frames = random.usize(1..10_000);
            let (mut bitmap, mut free) = (bitmap(frames), vec![false; frames]);
            // Memory arrives in pieces, and those that are never released are its holes.
            let mut cuts: Vec<_> = (0..20).map(|_| random.usize(..frames)).collect();
            cuts.extend([0, frames]);
            cuts.sort();
            let mut held: Vec<_> = cuts.windows(2).map(|cut| cut[0]..cut[1]).collect();

            for _ in 0..1000 {
                if random.u8(..5) < 2 && !held.is_empty() {
                    let run = held.swap_remove(random.usize(..held.len()));
                    free[run.clone()].fill(true);
                    bitmap.release(run);
                } else {
                    let limit = 1 << random.u8(..10);
                    let count = random.usize(1..=limit);
                    let first = bitmap.allocate(count);
                    assert_eq!(first, first_fit(&free, count), "seed {seed}");
                    if let Some(first) = first {
                        free[first..first + count].fill(false);
                        held.push(first..first + count);
                    }
                }
                assert_eq!(bitmap.free(), free.iter().filter(|&&free| free).count());
            }
        }
    }

    #[test]
    fn scattered_frames_serve_singles_but_no_run() {
        let mut bitmap = bitmap(8192);
        let odd = || (1..8192).step_by(2);
        odd().for_each(|frame| bitmap.release(frame..frame + 1));
        for count in [0, 2, usize::MAX] {
            assert_eq!(bitmap.allocate(count), None);
        }
        assert!(std::iter::from_fn(|| bitmap.allocate(1)).eq(odd()));
    }

    #[test]
    #[should_panic(expected = "freed twice")]
    fn a_double_free_is_caught() {
        let mut bitmap = bitmap(100);
        bitmap.release(10..20);
        bitmap.release(19..21);
    }
}

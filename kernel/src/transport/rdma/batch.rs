//! One turn's completions from one completion queue, in runs that are each for one QP.

use erdma::{Completion, Cq, Machine};

/// The most completions taken from one completion queue before the doorbells are rung.
const MOST: usize = 64;
/// How many completions one counts as if it brought data. Copying that takes longer than the rest,
/// and meanwhile hosts and other queues wait for the doorbells.
const DATA_WEIGHT: usize = 4;
/// The fewest that a batch takes, if so many are there.
pub(super) const FEWEST: usize = MOST / DATA_WEIGHT;

pub(super) struct Batch<'a, M> {
    cq: &'a mut Cq<M>,
    /// How many more may be taken.
    budget: usize,
    /// The first completion of the next run.
    next: Option<Completion>,
    /// The QP of the run that is being taken.
    qp_number: u32,
}

impl<'a, M: Machine> Batch<'a, M> {
    /// `None` if the completion queue is empty.
    #[inline(always)]
    pub fn of(cq: &'a mut Cq<M>) -> Option<Self> {
        Some(Self {
            next: Some(cq.poll()?),
            cq,
            budget: MOST - 1,
            qp_number: 0,
        })
    }

    /// The QP of the next run, if there is one.
    #[inline]
    pub fn next_qp(&self) -> Option<u32> {
        self.next.as_ref().map(Completion::qp_number)
    }

    /// Hands each completion of the next run to `take`, which says whether it brought data.
    #[inline(always)]
    pub fn for_run(&mut self, mut take: impl FnMut(Completion) -> bool) {
        let Some(mut completion) = self.next.take() else {
            return;
        };
        self.qp_number = completion.qp_number();
        loop {
            if take(completion) {
                self.budget = self.budget.saturating_sub(DATA_WEIGHT - 1);
            }
            let Some(next) = self.poll() else { return };
            if next.qp_number() != self.qp_number {
                self.next = Some(next);
                return;
            }
            completion = next;
        }
    }

    #[inline(always)]
    fn poll(&mut self) -> Option<Completion> {
        self.budget = self.budget.checked_sub(1)?;
        self.cq.poll()
    }
}

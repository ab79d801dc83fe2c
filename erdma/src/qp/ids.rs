//! Work ids of 64 bits. The low half travels as the token, so other work pays nothing for them.

use super::Qp;
use super::cursor::Cursor;
use crate::{Completion, Machine, Queue, Request, Result, Sge};
use alloc::collections::VecDeque;

/// The ids of one ring's work, each with its place in the ring, oldest first.
#[derive(Default)]
struct Ids(VecDeque<(u16, u64)>);

impl Ids {
    /// Forgets the retired work. Gives the id of that at `index`, if it has one.
    fn retire(&mut self, cursor: Cursor, index: u16) -> Option<u64> {
        let retired = core::iter::from_fn(|| self.0.pop_front_if(|it| !cursor.is_used(it.0)));
        retired.filter(|it| it.0 == index).last().map(|it| it.1)
    }

    /// Notes the id of work that was posted when the ring stood at `before`.
    fn add(&mut self, before: Cursor, id: u64) {
        self.retire(before, before.posted);
        self.0.push_back((before.posted, id));
    }
}

#[derive(Default)]
pub(super) struct WideIds {
    sends: Ids,
    receives: Ids,
}

/// These are for ids that do not fit a token, such as addresses. They may allocate until the QP has
/// been at its busiest. Work with ids and work with tokens can be mixed.
impl<M: Machine> Qp<M> {
    /// As [`post`](Self::post), with `id` in place of the request's token.
    pub fn post_with_id(&mut self, request: Request<'_>, id: u64) -> Result<()> {
        let before = self.sends.cursor;
        self.post(request.token(id as u32))?;
        self.ids.sends.add(before, id);
        Ok(())
    }

    /// As [`post_receive`](Self::post_receive), with `id` in place of a token.
    pub fn post_receive_with_id(&mut self, buffer: Sge<'_>, id: u64) -> Result<()> {
        let before = self.receives.cursor;
        self.post_receive(buffer, id as u32)?;
        self.ids.receives.add(before, id);
        Ok(())
    }

    /// As [`complete`](Self::complete), but gives the work's id, or its token if it has none.
    /// Once work has ids, retire all of the QP's completions with this.
    pub fn complete_with_id(&mut self, completion: &Completion) -> Result<u64> {
        let token = self.complete(completion)?;
        let id = match completion.queue() {
            Queue::Send => (self.ids.sends).retire(self.sends.cursor, completion.index),
            Queue::Receive => (self.ids.receives).retire(self.receives.cursor, completion.index),
        };
        Ok(id.unwrap_or(token.into()))
    }
}

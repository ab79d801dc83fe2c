//! Protection domains.

use crate::lifecycle::{Context, Number};
use crate::{Device, Machine, Result};
use alloc::sync::Arc;

/// A protection domain: a QP, and its peer, can use only the regions in the QP's own.
///
/// A clone is the same domain. It lasts as long as any clone, QP or region of it.
#[derive(Clone)]
pub struct Pd {
    pub(crate) context: Arc<Context>,
    number: Arc<Number>,
}

impl Pd {
    /// The domain's number on the adapter.
    pub fn number(&self) -> u32 {
        self.number.value
    }
}

impl<M: Machine> Device<M> {
    /// Makes a protection domain. That takes no command.
    pub fn create_pd(&self) -> Result<Pd> {
        Ok(Pd {
            context: self.context().clone(),
            number: Arc::new(self.pd_numbers.take()?),
        })
    }
}

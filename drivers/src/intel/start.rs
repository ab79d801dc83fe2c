//! Starts a port's queues (82576, sections 4.5.9 and 4.5.10; 82574, sections 4.6.5 and 4.6.6).

use alloc::vec::Vec;

use dma::Registers;

use super::models::Family;
use super::receive::Receiver;
use super::registers::*;
use super::ring::SLOT_SIZE;
use super::transmit::Transmitter;
use super::{Card, Error, Port, RssKey};

impl<M: Registers> Port<M> {
    /// Starts one queue pair, with no offloads. The function needs bus mastering.
    pub fn start(self) -> Result<Card<M>, Error> {
        Ok(self.start_pairs(1, None)?.remove(0))
    }

    /// Gives at least one queue pair. With a key for RSS, they are tuned.
    #[cold]
    #[inline(never)]
    pub(super) fn start_pairs(
        self,
        pairs: usize,
        key: Option<&RssKey>,
    ) -> Result<Vec<Card<M>>, Error> {
        let (pairs, is_tuned) = (pairs.clamp(1, self.model.queue_pairs.into()), key.is_some());
        let mut cards = Vec::with_capacity(pairs);
        for pair in 0..pairs {
            let [receive, transmit] = self.family().queue_registers(pair);
            if self.family() == Family::Igb {
                // The first pair is enabled by a reset, and a ring may change only while it is not.
                self.write(DCTL.of(receive), 0);
                self.write(DCTL.of(transmit), 0);
            }
            cards.push(Card {
                receive: Receiver::new(&self, receive, is_tuned)?,
                transmit: Transmitter::new(&self, transmit, is_tuned)?,
                is_tuned,
            });
            self.set_up_pair(receive, transmit, pairs);
        }
        if let Some(key) = key {
            self.spread(pairs, key);
        }
        self.write(RXCSUM, RXCSUM_TUOFL | RXCSUM_PCSD);
        // IPv6 finds its neighbours by multicast. Buffers are of 2 KiB unless a bit says otherwise.
        self.write(RCTL, RCTL_EN | RCTL_MPE | RCTL_LPE | RCTL_BAM | RCTL_SECRC);
        self.change(TCTL, 0, TCTL_EN | TCTL_PSP);
        for card in &mut cards {
            // The igb family ignores a tail until the queue says that it is enabled.
            let runs = |queue| self.read(DCTL.of(queue)) & igb::DCTL_ENABLE != 0;
            let queues = [card.receive.ring.registers, card.transmit.ring.registers];
            self.wait("start its queues", || {
                self.family() != Family::Igb || queues.into_iter().all(runs)
            })?;
            card.flush();
        }
        Ok(cards)
    }

    fn set_up_pair(&self, receive: usize, transmit: usize, pairs: usize) {
        match self.family() {
            Family::Igb => {
                use igb::*;
                // A full queue drops its own frames, or it would hold up those of the others.
                let kibibytes = (SLOT_SIZE >> 10) as u32;
                self.write(
                    SRRCTL.of(receive),
                    kibibytes | SRRCTL_ADVANCED | SRRCTL_DROP_EN,
                );
                let control = DCTL_ENABLE | DCTL_PREFETCH;
                self.write(DCTL.of(receive), control | DCTL_WRITE_BACK_EACH);
                self.write(DCTL.of(transmit), control);
            }
            Family::E1000e => {
                use e1000e::*;
                self.change(RFCTL, 0, RFCTL_EXSTEN);
                let control = TXDCTL_REQUIRED | TXDCTL_GRAN | DCTL_WRITE_BACK_EACH;
                self.write(DCTL.of(transmit), control);
                let shared = if pairs > 1 { TARC_TWO_QUEUES } else { 0 };
                self.change(TARC.of(transmit), 0, TARC_ENABLE | TARC_ERRATA | shared);
                self.change(TCTL, 0, TCTL_MULR);
            }
        }
    }

    /// TCP's connections go to all `pairs` but the first, which gets everything else (82576, section
    /// 7.1.1.7; 82574, section 7.1.11).
    fn spread(&self, pairs: usize, key: &RssKey) {
        if pairs == 1 {
            return;
        }
        let (mode, shift) = match self.family() {
            Family::Igb => (igb::MRQC_RSS, 0),
            Family::E1000e => (e1000e::MRQC_RSS, e1000e::RETA_QUEUE_SHIFT),
        };
        for (index, word) in key.as_chunks().0.iter().enumerate() {
            self.write(RSSRK.at(index), u32::from_le_bytes(*word));
        }
        for index in 0..RETA_WORDS {
            let entry = |byte| ((1 + (4 * index + byte) % (pairs - 1)) << shift) as u8;
            self.write(
                RETA.at(index),
                u32::from_le_bytes(core::array::from_fn(entry)),
            );
        }
        self.write(MRQC, mode | MRQC_HASH_TCP);
    }
}

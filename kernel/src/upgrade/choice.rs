//! Which firmware boots: a GRUB environment block, which GRUB and the firmware both write.

use alloc::format;
use alloc::vec::Vec;

const MIB: u64 = 1 << 20;
/// The place on a boot disk of the partition that has the block and the slots.
pub const PARTITION_START: u64 = 18 * MIB;
/// That of the block. GRUB writes only to files, so a tar header comes before it.
pub const CHOICE_START: u64 = PARTITION_START + 512;
/// The size of that block. It is one sector, so a power cut cannot tear it.
pub const CHOICE_SIZE: usize = 512;
/// The most bytes of a firmware.
pub const SLOT_SIZE: u64 = 16 * MIB;
const SIGNATURE: &str = "# GRUB Environment Block\n";

/// Where a firmware is on the boot disk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Slot {
    /// `pollux.elf`, which no upgrade changes.
    #[default]
    Base,
    /// The first of the two that upgrades fill in turn.
    A,
    /// The second.
    B,
}

impl Slot {
    /// What GRUB and the status call it.
    pub fn name(self) -> &'static str {
        ["base", "a", "b"][self as usize]
    }

    /// The reverse of [`name`](Self::name).
    pub fn named(name: &str) -> Option<Self> {
        [Self::Base, Self::A, Self::B]
            .into_iter()
            .find(|it| it.name() == name)
    }

    /// Its place on the disk, unless it is a file.
    pub fn start(self) -> Option<u64> {
        Some(PARTITION_START + MIB + (self as u64).checked_sub(1)? * SLOT_SIZE)
    }
}

/// What the block says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Choice {
    /// What boots, unless there is a `trial`.
    pub kept: Slot,
    /// What was kept before.
    pub previous: Option<Slot>,
    /// What the next boot tries. GRUB moves it to `tried` first, so it is tried once.
    pub trial: Option<Slot>,
    /// What is on trial now, or has failed its trial.
    pub tried: Option<Slot>,
    /// How many namespaces the kept firmware could not serve, if that is known.
    pub unserved: Option<usize>,
    /// Whether the base is older than the slots. It may not know what later ones save, such as
    /// reservations, so no rollback leads to it.
    pub has_old_base: bool,
}

impl Choice {
    /// `None` if it is no environment block.
    pub fn parse(block: &[u8]) -> Option<Self> {
        let text = str::from_utf8(block.get(..CHOICE_SIZE)?)
            .ok()?
            .strip_prefix(SIGNATURE)?;
        let value =
            |name: &str| (text.lines()).find_map(|it| it.strip_prefix(name)?.strip_prefix('='));
        let slot = |name| value(name).and_then(Slot::named);
        Some(Self {
            kept: slot("kept").unwrap_or_default(),
            previous: slot("previous"),
            trial: slot("trial"),
            tried: slot("tried"),
            unserved: value("unserved").and_then(|it| it.parse().ok()),
            has_old_base: value("base") == Some("old"),
        })
    }

    /// The block.
    pub fn to_bytes(self) -> Vec<u8> {
        let [previous, trial, tried] =
            [self.previous, self.trial, self.tried].map(|it| it.map_or("", Slot::name));
        let (kept, unserved) = (
            self.kept.name(),
            self.unserved.map(|it| format!("unserved={it}\n")),
        );
        let unserved = unserved.unwrap_or_default();
        let base = if self.has_old_base { "base=old\n" } else { "" };
        let text = format!(
            "{SIGNATURE}kept={kept}\nprevious={previous}\ntrial={trial}\ntried={tried}\n{unserved}{base}"
        );
        let mut block = text.into_bytes();
        block.resize(CHOICE_SIZE, b'#');
        block
    }

    /// The slot that an upgrade fills, with its place, and the choice that must hold meanwhile.
    pub fn vacate(self) -> (Slot, u64, Self) {
        let spare = match (self.kept, self.previous) {
            (Slot::A, _) | (Slot::Base, Some(Slot::A)) => Slot::B,
            _ => Slot::A,
        };
        let meanwhile = self.settled(self.kept, self.previous.filter(|&it| it != spare));
        (spare, spare.start().expect("it is not the base"), meanwhile)
    }

    /// The choice that tries `slot` at the next boot.
    pub fn trying(self, slot: Slot, unserved: Option<usize>) -> Self {
        Self {
            trial: Some(slot),
            tried: None,
            unserved,
            ..self
        }
    }

    /// The choice that boots `slot` from now on.
    pub fn keeping(self, slot: Slot) -> Self {
        self.settled(slot, Some(self.kept))
    }

    /// What holds if the loader has booted `slot` because the kept one did not load.
    pub fn fallen_to(self, slot: Slot) -> Self {
        Self {
            tried: Some(self.kept),
            ..self.settled(slot, self.previous)
        }
    }

    fn settled(self, kept: Slot, previous: Option<Slot>) -> Self {
        Self {
            kept,
            previous: previous.filter(|&it| it != kept && !(it == Slot::Base && self.has_old_base)),
            has_old_base: self.has_old_base,
            ..Self::default()
        }
    }
}

#[test]
fn an_upgrade_spares_the_rollback_while_it_can_and_none_leads_to_an_old_base() {
    use Slot::{A, B, Base};
    let rolled_back = Choice::default().keeping(A).keeping(Base);
    let (spare, _, meanwhile) = rolled_back.vacate();
    assert_eq!((spare, meanwhile.previous), (B, Some(A)));

    let old = Choice {
        has_old_base: true,
        ..Choice::default()
    };
    let kept = Choice::parse(&old.keeping(A).to_bytes()).unwrap();
    assert_eq!(kept.previous, None);
    assert_eq!(kept.fallen_to(Base).keeping(B).previous, None);
    assert_eq!(kept.keeping(B).previous, Some(A));
}

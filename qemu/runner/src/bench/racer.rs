//! The targets that race.

/// Each one's number is its column in the figures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Racer {
    Pollux,
    Nvmet,
    Spdk,
}

impl Racer {
    pub(super) const ALL: [Self; 3] = [Self::Pollux, Self::Nvmet, Self::Spdk];
    /// Those that need nothing from the user.
    pub(super) const BUILT_IN: [Self; 2] = [Self::Pollux, Self::Nvmet];

    pub(crate) fn name(self) -> &'static str {
        ["Pollux", "nvmet", "SPDK"][self as usize]
    }

    /// Its name in the JSON.
    pub(super) fn key(self) -> &'static str {
        ["pollux", "peer", "spdk"][self as usize]
    }
}

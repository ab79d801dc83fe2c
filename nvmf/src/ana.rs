//! Asymmetric namespace access (ANA): how good a path to a namespace this target is.

/// The state of a group of namespaces. The value is the one in the ANA log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub enum AnaState {
    /// Hosts prefer this path.
    #[default]
    Optimized = 1,
    /// Hosts use this path when they have no optimized one.
    NonOptimized = 2,
    /// Commands fail with a status that sends the host to another path.
    Inaccessible = 3,
}

impl AnaState {
    /// Every state.
    pub const ALL: [Self; 3] = [Self::Optimized, Self::NonOptimized, Self::Inaccessible];

    /// Its name in a configuration.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Optimized => "optimized",
            Self::NonOptimized => "non-optimized",
            Self::Inaccessible => "inaccessible",
        }
    }
}

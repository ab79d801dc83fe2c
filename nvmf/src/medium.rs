//! What a target passes on about the drives behind its namespaces.

/// The sizes of write that suit a namespace. Each is in blocks less one, as NVMe counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Shape {
    /// A physical block: a power of two, which a power cut does not tear.
    pub physical: u16,
    /// The smallest write that the drive need not merge with old data.
    pub preferred: u16,
    /// The write that the drive is fastest at.
    pub optimal: u16,
}

impl Shape {
    /// What holds for a namespace that has blocks on both.
    pub fn common(self, other: Self) -> Self {
        Self {
            physical: self.physical.min(other.physical),
            preferred: self.preferred.max(other.preferred),
            optimal: self.optimal.max(other.optimal),
        }
    }
}

/// A drive's own figures (Base, "SMART / Health Information").
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Smart {
    /// One bit for each kind of trouble.
    pub critical_warning: u8,
    /// In kelvins, or 0 if the drive does not tell.
    pub temperature: u16,
    /// The spare capacity that is left, in percent.
    pub spare: u8,
    /// The spare capacity below which the drive warns.
    pub spare_threshold: u8,
    /// How much of its rated life it has used, in percent.
    pub percent_used: u8,
    /// Over its whole life.
    pub power_on_hours: u64,
    /// Over its whole life.
    pub media_errors: u64,
}

impl Smart {
    /// The bytes in the log page.
    pub const SIZE: usize = 512;

    /// For storage that reports nothing.
    pub const UNKNOWN: Self = Self {
        critical_warning: 0,
        temperature: 0,
        spare: 100,
        spare_threshold: 0,
        percent_used: 0,
        power_on_hours: 0,
        media_errors: 0,
    };

    /// Reads the log page.
    pub fn parse(page: &[u8; Self::SIZE]) -> Self {
        let counter = |at: usize| {
            let wide = u128::from_le_bytes(core::array::from_fn(|index| page[at + index]));
            u64::try_from(wide).unwrap_or(u64::MAX)
        };
        Self {
            critical_warning: page[0],
            temperature: u16::from_le_bytes([page[1], page[2]]),
            spare: page[3],
            spare_threshold: page[4],
            percent_used: page[5],
            power_on_hours: counter(128),
            media_errors: counter(160),
        }
    }

    /// The worse of each figure.
    pub fn worst(self, other: Self) -> Self {
        Self {
            critical_warning: self.critical_warning | other.critical_warning,
            temperature: self.temperature.max(other.temperature),
            spare: self.spare.min(other.spare),
            spare_threshold: self.spare_threshold.max(other.spare_threshold),
            percent_used: self.percent_used.max(other.percent_used),
            power_on_hours: self.power_on_hours.max(other.power_on_hours),
            media_errors: self.media_errors.max(other.media_errors),
        }
    }

    /// What its critical warning says, in words.
    pub fn warnings(self) -> impl Iterator<Item = &'static str> {
        const WORDS: [&str; 8] = [
            "little spare capacity",
            "a temperature out of range",
            "degraded reliability",
            "read-only media",
            "a failed backup of its cache",
            "read-only persistent memory",
            "a fault of an unknown kind",
            "a fault of an unknown kind",
        ];
        let is_set = move |&(bit, _): &(usize, _)| self.critical_warning >> bit & 1 != 0;
        WORDS.into_iter().enumerate().filter(is_set).map(|it| it.1)
    }
}

//! The time of day, as text.

use core::fmt::{self, Display};
use core::time::Duration;

use time::UtcDateTime;

/// A time since 1970, shown in RFC 3339's form.
#[derive(Clone, Copy)]
pub(crate) struct Timestamp(pub Duration);

impl Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let moment =
            UtcDateTime::from_unix_timestamp(self.0.as_secs() as i64).unwrap_or(UtcDateTime::MAX);
        let ((year, month, day), (hour, minute, second)) =
            (moment.to_calendar_date(), moment.as_hms());
        let (month, millis) = (month as u8, self.0.subsec_millis());
        write!(
            f,
            "{year:04}-{month:02}-{day:02}T{hour:02}:{minute:02}:{second:02}.{millis:03}Z"
        )
    }
}

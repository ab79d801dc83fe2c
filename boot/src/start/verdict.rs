//! From what a main function or a test returns to the kernel's exit status.

use core::fmt::{Debug, Display};

/// What a main function may return. It becomes the status of [`power::exit`](crate::power::exit).
///
/// [`entry!`](crate::entry) logs an error's `Display` text if it has one, and else its `Debug` form.
pub trait Verdict {
    /// Logs a failure's cause, and tells whether the kernel passed.
    fn passed(self) -> bool;
}

impl Verdict for () {
    fn passed(self) -> bool {
        true
    }
}

impl<E: Debug> Verdict for Result<(), E> {
    fn passed(self) -> bool {
        self.inspect_err(|error| log::error!("{error:?}")).is_ok()
    }
}

/// A verdict whose type is known where a macro expands. There a method call prefers the inherent
/// `passed` if its bounds hold, which no generic function could do.
pub struct Returned<T>(pub T);

impl<E: Display> Returned<Result<(), E>> {
    /// Logs an error's text, and tells whether the kernel passed.
    pub fn passed(self) -> bool {
        self.0.inspect_err(|error| log::error!("{error}")).is_ok()
    }
}

impl<T: Verdict> Verdict for Returned<T> {
    fn passed(self) -> bool {
        self.0.passed()
    }
}

/// Whether the verdict is a pass.
#[doc(hidden)]
#[macro_export]
macro_rules! __passed {
    ($verdict:expr) => {{
        #[allow(unused_imports)]
        use $crate::Verdict as _;
        $crate::__private::Returned($verdict).passed()
    }};
}

//! Compile errors that name the cure for a project that is not set up to build a kernel.

use core::ops::Deref;

/// Fails to compile where a kernel lacks `panic = "abort"` or its build script.
#[doc(hidden)]
#[macro_export]
macro_rules! __check_project {
    () => {
        // Cargo sets this only for a package that has a build script.
        #[cfg(panic = "abort")]
        const _: () = assert!(
            option_env!("OUT_DIR").is_some(),
            "{}",
            "a kernel needs a build.rs beside its Cargo.toml, with this line in its `main`:\n\
             println!(\"cargo::rustc-link-arg-bins={}\", std::env::var(\"DEP_BOOT_LINK\").unwrap());"
        );

        // A module of its own has only the prelude's traits. `cargo doc` ignores the profile.
        #[cfg(not(any(panic = "abort", doc)))]
        mod boot_unwinding {
            const _: fn() = || _ = $crate::__private::Unwinding(()).to_owned();
        }
    };
}

/// Tells a program with `std`, which may unwind, from a kernel. Only `std`'s prelude has `ToOwned`,
/// and without that a call of `to_owned` goes on to `WithoutStd`.
#[derive(Clone)]
pub struct Unwinding<T>(pub T);

/// Its `to_owned` never compiles.
pub struct WithoutStd<T>(core::marker::PhantomData<T>);

impl<T: 'static> Deref for Unwinding<T> {
    type Target = WithoutStd<T>;

    fn deref(&self) -> &WithoutStd<T> {
        &WithoutStd(core::marker::PhantomData)
    }
}

impl<T> WithoutStd<T> {
    /// Raises the error of `Aborts`.
    pub fn to_owned(&self)
    where
        T: Aborts,
    {
    }
}

/// Nothing implements this.
#[diagnostic::on_unimplemented(
    message = "a kernel cannot unwind: set `panic = \"abort\"` under [profile.dev] and [profile.release] in Cargo.toml",
    label = "this kernel is built to unwind",
    note = "`cargo test` ignores that setting, and needs `-C panic=abort` among the `rustflags` in .cargo/config.toml",
    note = "$RUSTFLAGS replaces those flags, so if it is set, add `-C panic=abort` to it"
)]
pub trait Aborts {}

//! What the adapter and a driver agree on: registers, doorbells, commands and ring entries.
//!
//! Types only, so that a model of the adapter can decode what the driver encodes. Structures
//! convert to and from bytes with `zerocopy`. Bit fields are listed from bit 0 up, and plain
//! integers are little-endian. This module is not part of the crate's stable interface.

#[cfg(target_endian = "big")]
compile_error!("the erdma layouts assume a little-endian CPU");

/// Declares byte-sized codes that can be looked up by value.
macro_rules! codes {
    ($($(#[$meta:meta])* pub enum $name:ident {
        $($(#[$variant_meta:meta])* $variant:ident = $code:literal,)*
    })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[repr(u8)]
        pub enum $name {
            $($(#[$variant_meta])* $variant = $code,)*
        }

        impl $name {
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => stringify!($variant),)*
                }
            }

            #[inline]
            pub const fn from_code(code: u8) -> Option<Self> {
                match code {
                    $($code => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }
    )*};
}

/// Declares words of bit fields, whose accessors inline across crates.
macro_rules! words {
    ($($(#[$meta:meta])* pub struct $name:ident: $word:ident {
        $($(#[$($attribute:tt)*])* $visibility:vis $field:ident: $type:ident,)*
    })*) => {$(
        $(#[$meta])*
        #[bitfield_struct::bitfield($word)]
        #[derive(PartialEq, Eq)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes)]
        #[derive(zerocopy::Immutable, zerocopy::KnownLayout)]
        pub struct $name {
            $($(#[$($attribute)*])* #[inline] $visibility $field: $type,)*
        }
    )*};
}

/// Declares structures without padding, and checks the size of each.
macro_rules! layouts {
    ($($(#[$meta:meta])* pub struct $name:ident [$size:literal] { $($fields:tt)* })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes)]
        #[derive(zerocopy::Immutable, zerocopy::KnownLayout)]
        #[repr(C)]
        pub struct $name { $($fields)* }

        const _: () = assert!(size_of::<$name>() == $size);
    )*};
}

pub mod command;
pub mod completion;
pub mod doorbell;
pub mod limits;
pub mod mpa;
pub mod register;
pub mod roce;
pub mod work;

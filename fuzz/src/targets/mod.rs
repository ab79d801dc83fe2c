//! The list of targets. Each is a module with a `run` and a `seeds`.

macro_rules! targets {
    ($($name:ident),*) => {
        /// Every target.
        pub const TARGETS: &[crate::Target] = &[$(crate::Target {
            name: stringify!($name),
            run: |bytes| $name::run(bytes).into(),
            seeds: $name::seeds,
        }),*];
    };
}

mod adapter;
mod compat;
mod config;
mod crash;
mod gpt;
mod host;
pub mod import;
mod lvm;
mod management;
mod network;
mod platform;
mod roce;
mod store;
mod tcp;
mod tls;
mod tls_psk;
mod upkeep;

targets!(
    adapter, compat, config, crash, gpt, host, import, lvm, management, network, platform, roce,
    store, tcp, tls, tls_psk, upkeep
);

//! Runs the kernels of `tests/kernels`.

mod boot;
mod newcomer;
mod verbs;

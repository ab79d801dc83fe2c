//! The runner: its command line, its lab and its images.

mod bench;
mod command_line;
mod failures;
mod image;
mod lab;
mod run_kernel;
mod secrets;

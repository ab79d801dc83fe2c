//! Serves modelled erdma functions to QEMU over vfio-user.

fn main() -> std::process::ExitCode {
    erdma_model::serve(std::env::args_os().skip(1))
}

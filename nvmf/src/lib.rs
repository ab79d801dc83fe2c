//! NVMe over Fabrics target logic, free of I/O.
#![no_std]

//! A native NVMe over Fabrics host on the erdma crate.

//! End-to-end tests of Pollux.

//! The Pollux command line.

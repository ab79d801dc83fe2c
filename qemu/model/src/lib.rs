//! A strict model of the erdma adapter.

//! ana

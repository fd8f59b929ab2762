//! The schedule language.

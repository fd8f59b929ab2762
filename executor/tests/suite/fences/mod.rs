//! The kernel has every release, acquire and fence that separate GPUs need, and the check of
//! [`crate::ordering`] would notice the loss of any one.

mod litmus;
mod mutants;
mod under_hip;
mod workloads;

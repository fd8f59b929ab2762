//! An all-to-all schedule as routes, on which shares of any length can travel.
//!
//! A schedule's scratch, slots and waits suit equal chunks. What holds for any lengths is the way
//! that each chunk takes, so [`Routes`] keeps only that, and [`Stages`] is one rank's part in it.

mod routes;
mod stages;

pub use routes::{Flow, Routes};
pub use stages::Stages;

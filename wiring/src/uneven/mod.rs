//! An all-to-all schedule as routes, on which shares of any length can travel.
//!
//! A schedule's scratch, slots and waits suit equal chunks. What holds for any lengths is the way
//! that each chunk takes, so [`Routes`] keeps only that. One rank's part in it is a [`PipeTable`] where
//! flags can travel in the data, and [`Stages`] anywhere.

mod pipes;
mod routes;
mod stages;

pub use pipes::{PIPED_BYTES, PacketSize, PipeGrid, PipeTable};
pub use routes::{Flow, Routes};
pub use stages::Stages;

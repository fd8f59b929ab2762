//! A model of the three upstream runtimes that shares no code with the product: what their parser
//! takes, and what their kernel then does, quirks included. It panics on a file that they refuse.

mod kernel;
mod parser;

pub use kernel::{Memory, run};
pub use parser::{Algo, parse};

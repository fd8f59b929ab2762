//! The bounds that make every evaluation end, in bounded memory.

/// Bytes in a source and all that it imports.
pub const SOURCE_BYTES: usize = 4 << 20;
/// Files that a source imports, directly or not.
pub const IMPORTS: usize = 64;
/// Brackets, loop variables and prefix operators within one another.
pub const NESTING: usize = 32;
/// Calls within one another.
pub const CALL_DEPTH: usize = 128;
/// Loop turns, statements and operations in one evaluation.
pub const WORK: u64 = 1 << 29;
/// Items of all the lists and sums that one evaluation makes.
pub const ITEMS: u64 = 1 << 25;
/// Sources and destinations of all assignments and postconditions.
pub const OPERANDS: u64 = 1 << 25;
/// Lines that one evaluation prints. Further ones are left out.
pub const PRINTED_LINES: usize = 1000;
/// Scratch buffers that one evaluation declares.
pub const SCRATCH_BUFFERS: usize = 1 << 16;

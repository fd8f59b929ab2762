//! The device source of the interpreter, and the records that it shares with the host.

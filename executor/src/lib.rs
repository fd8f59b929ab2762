//! Communicators and the back ends that run verified schedules.

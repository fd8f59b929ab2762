//! Built-in schedules, the loading of users' schedules, and selection among them.

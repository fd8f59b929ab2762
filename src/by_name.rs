//! For serde's `with`: a value is stored as the word that the command line has for it.

use serde::{Deserialize, Deserializer, Serializer, de::Error};
use std::fmt::Display;

pub fn serialize<S: Serializer>(value: &impl Display, to: S) -> Result<S::Ok, S::Error> {
    to.collect_str(value)
}

pub fn optional<S: Serializer>(value: &Option<impl Display>, to: S) -> Result<S::Ok, S::Error> {
    match value {
        Some(value) => to.collect_str(value),
        None => to.serialize_none(),
    }
}

pub fn deserialize<'a, D: Deserializer<'a>, T: std::str::FromStr<Err = String>>(
    from: D,
) -> Result<T, D::Error> {
    String::deserialize(from)?.parse().map_err(Error::custom)
}

//! Packs several byte strings into one, each after its length, and unpacks them again.

pub fn join<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut joined = Vec::new();
    for part in parts {
        joined.extend((part.len() as u64).to_le_bytes());
        joined.extend(part);
    }
    joined
}

/// It ends at a part that is cut short.
pub fn split(mut joined: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (length, rest) = joined.split_first_chunk()?;
        let part;
        (part, joined) = rest.split_at_checked(u64::from_le_bytes(*length) as usize)?;
        Some(part)
    })
}

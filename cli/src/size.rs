//! Sizes as people write them, in powers of 1024.

const UNITS: [(char, u32); 3] = [('G', 30), ('M', 20), ('K', 10)];

/// Takes `4096`, `64K`, `1.5M` and `2GiB`. For clap's `value_parser`.
pub fn parse(text: &str) -> Result<u64, String> {
    let invalid = || format!("`{text}` is not a size; write bytes, or a number with K, M or G");
    let upper = text.trim().to_ascii_uppercase();
    let (number, shift) = UNITS
        .into_iter()
        .find_map(|(letter, shift)| {
            let (number, rest) = upper.split_once(letter)?;
            ["", "B", "IB"].contains(&rest).then_some((number, shift))
        })
        .unwrap_or((upper.strip_suffix('B').unwrap_or(&upper), 0));
    let (whole, fraction) = number.trim_end().split_once('.').unwrap_or((number.trim_end(), ""));
    let digits: u64 = format!("{whole}{fraction}").parse().map_err(|_| invalid())?;
    let scale = 10u128.checked_pow(fraction.len() as u32).ok_or_else(invalid)?;
    let scaled = u128::from(digits) << shift;
    if scaled % scale != 0 {
        return Err(format!("`{text}` is not a whole number of bytes"));
    }
    u64::try_from(scaled / scale).map_err(|_| format!("`{text}` is too large"))
}

/// The shortest exact spelling that [`parse`] takes.
pub fn format(bytes: u64) -> String {
    match UNITS.into_iter().find(|&(_, shift)| bytes != 0 && bytes.trailing_zeros() >= shift) {
        Some((letter, shift)) => format!("{}{letter}", bytes >> shift),
        None => bytes.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_are_powers_of_1024() {
        let sizes =
            [("0", 0), ("12B", 12), ("64k", 1 << 16), ("1.5M", 3 << 19), ("2 GiB", 1 << 31)];
        for (text, bytes) in sizes {
            assert_eq!(parse(text), Ok(bytes), "{text}");
            assert_eq!(parse(&format(bytes)), Ok(bytes));
        }
    }

    #[test]
    fn anything_else_is_refused() {
        for text in ["", "K", "-1", "1.5", "0.1K", "1T", "1KK", "1e3", "1,024", "99999999999G"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}

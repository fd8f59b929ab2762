//! Sizes as people write them, in powers of 1024.

const UNITS: [(char, u32); 3] = [('G', 30), ('M', 20), ('K', 10)];

/// Reads a size such as `4096`, `64K`, `1.5M` or `2GiB` as bytes.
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

/// Reads sizes such as `1K,1M`, and ranges to double through such as `1K..1G`. They come out ascending.
pub fn parse_list(text: &str) -> Result<Vec<u64>, String> {
    let mut sizes = Vec::new();
    for item in text.split(',') {
        let (first, last) = item.split_once("..").or(item.split_once(':')).unwrap_or((item, item));
        let (first, last) = (parse(first)?, parse(last)?);
        if first > last {
            return Err(format!("the range `{item}` ends before it starts"));
        }
        let doubled = std::iter::successors(Some(first), |size| Some(size.checked_mul(2)?.max(1)));
        sizes.extend(doubled.take_while(|&size| size < last).chain([last]));
    }
    sizes.sort_unstable();
    sizes.dedup();
    Ok(sizes)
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

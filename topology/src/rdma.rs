//! What NCCL's variables say of a host's RDMA ports. Detection, the runtime and predictions all read them here.

/// The default is NCCL's: every port is used, and reaches every other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RdmaRules {
    /// NCCL_IB_DISABLE is not 0, so no port is used.
    pub is_disabled: bool,
    /// NCCL_CROSS_NIC is 0, so a port reaches only its like on other hosts.
    pub has_separate_rails: bool,
}

/// A value that is no number is passed over, as NCCL does, and adds to the `warnings`.
pub(crate) fn number_in(
    name: &str,
    var: impl Fn(&str) -> Option<String>,
    warnings: &mut Vec<String>,
) -> Option<i64> {
    let value = var(name).filter(|it| !it.trim().is_empty())?;
    let digits = value.trim();
    let number = digits.strip_prefix("0x").map_or(digits.parse(), |it| i64::from_str_radix(it, 16));
    if number.is_err() {
        warnings.push(format!("{name}: `{value}` is not a number; it is passed over"));
    }
    number.ok()
}

impl RdmaRules {
    pub fn from_vars(var: impl Fn(&str) -> Option<String>, warnings: &mut Vec<String>) -> Self {
        let mut number = |name| number_in(name, &var, warnings);
        RdmaRules {
            is_disabled: number("NCCL_IB_DISABLE").is_some_and(|it| it != 0),
            has_separate_rails: number("NCCL_CROSS_NIC") == Some(0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_read_as_nccl_reads_them() {
        for (value, expected) in [
            ("", (false, false, 0)),
            (" 0 ", (false, true, 0)),
            ("0x0", (false, true, 0)),
            ("2", (true, false, 0)),
            ("yes", (false, false, 2)),
        ] {
            let mut warnings = Vec::new();
            let rules = RdmaRules::from_vars(|_| Some(value.into()), &mut warnings);
            let found = (rules.is_disabled, rules.has_separate_rails, warnings.len());
            assert_eq!(found, expected, "{value}");
        }
    }
}

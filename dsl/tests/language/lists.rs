//! Strided ranges and joins, and the faults of those, of `in` and of powers.

use crate::body;
use msccl_compiler::{Code, Sources};

#[test]
fn lists_have_their_items() {
    for (expression, expected) in [
        ("0..7 by 3", "[0, 3, 6]"),
        ("0..6 by 3", "[0, 3]"),
        ("..=6 by 1 + 2", "[0, 3, 6]"),
        ("5..0 by -2", "[5, 3, 1]"),
        ("4..=0 by -2", "[4, 2, 0]"),
        ("4..0 by 2", "[]"),
        ("0..by by by", "[0]"),
        (
            "-0x7fffffffffffffff..=0x7fffffffffffffff by 0x7fffffffffffffff",
            "[-9223372036854775807, 0, 9223372036854775807]",
        ),
        ("[5, 6, 7, 8][1..4 by 2]", "[6, 8]"),
        ("[1] + (2..4) + [[4]]", "[1, 2, 3, [4]]"),
        ("[pair + [3], pair]", "[[1, 2, 3], [1, 2]]"),
        ("sum([r, r] for r in 0..2)", "[0, 0, 1, 1]"),
        ("[input[0]] + [input[1]]", "[input[0], input[1]]"),
    ] {
        let source =
            format!("let by = 2; let pair = [1, 2]; let it = {expression}; require 0, \"{{it}}\"");
        assert_eq!(body(&source).unwrap_err()[0].message, expected, "{expression}");
    }
}

#[test]
fn what_has_no_value_is_an_error() {
    for (expression, code, message) in [
        ("0..4 by 0", Code::Arithmetic, "a stride of 0"),
        ("0..1 << 60 by 2", Code::Limit, "items"),
        ("(0..1 << 60) + [1]", Code::Limit, "items"),
        ("[1] + 2", Code::Type, "expected a list or a range"),
        ("input[0][0..4 by 2]", Code::Type, "expected a number or a range"),
        ("[1, 2][[2]]", Code::OutOfBounds, "2 is outside the list"),
        ("1 in 2", Code::Type, "expected a list or a range"),
        ("input[0] in [input[0]]", Code::Type, "expected a number or a list"),
        ("1 in [1] in [1]", Code::Syntax, "comparisons do not chain"),
        ("1 in [1] == 1", Code::Syntax, "comparisons do not chain"),
        ("2 ** 63", Code::Arithmetic, "does not fit"),
        ("2 ** 8G", Code::Arithmetic, "does not fit"),
        ("2 ** -1", Code::Arithmetic, "a negative power"),
        ("2 ** 2 ** 2", Code::Syntax, "powers do not chain"),
        ("max(1, b = 2)", Code::Syntax, "only an imported algorithm"),
    ] {
        let fault = body(&format!("let it = {expression}")).unwrap_err().remove(0);
        assert!(fault.code == code && fault.message.contains(message), "{expression}: {fault}");
    }
}

#[test]
fn the_formatter_spaces_them() {
    let text = "let a=0 .. 8  by  2**k\nlet b=a  not  in 0 ..= n-1 by -1 and(1)in[1]+a\nprocedure p(){f(a,b,root=1)}\n";
    let tidy = "let a = 0..8 by 2 ** k\nlet b = a not in 0..=n - 1 by -1 and (1) in [1] + a\nprocedure p() { f(a, b, root = 1) }\n";
    assert_eq!(msccl_dsl::format(Sources::default().add("a", text), text).unwrap(), tidy);
}

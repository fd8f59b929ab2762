//! Numbers, lists, names and calls.

use crate::{body, parse};
use msccl_compiler::{Code, CollectiveKind};

/// The number that `expression` gives after `definitions`, read from a failed requirement.
fn value_after(definitions: &str, expression: &str) -> i64 {
    let source = format!("{definitions}\nlet it = {expression}\nrequire 0, \"{{it}}\"");
    let fault = body(&source).unwrap_err().remove(0);
    assert_eq!(fault.code, Code::Require, "{expression}: {fault}");
    fault.message.parse().unwrap()
}

#[test]
fn expressions_have_their_values() {
    for (expression, expected) in [
        ("1 + 2 * 3 - 4", 3),
        ("10 - 3 - 2", 5),
        ("2 * 7 % 4 * 3", 6),
        ("-7 / 2", -4),
        ("7 / -2", -4),
        ("-1 % 8", 7),
        ("1 % -8", -7),
        ("1 << 2 + 1", 8),
        ("6 ^ 1 << 2", 2),
        ("1 | 6 & 3 ^ 8", 11),
        ("5 & 1 == 1", 1),
        ("-8 >> 100", -1),
        ("~5 + - -2", -4),
        ("12 & -12", 4),
        ("not 1 == 2", 1),
        ("not 0 and 0", 0),
        ("1 or 0 and 0", 1),
        ("7 and 9", 1),
        ("0 and 1 / 0", 0),
        ("3 or 1 / 0", 1),
        ("(2 <= 2) + (2 >= 3) + (2 != 3) + (3 > 2) + (2 < 2)", 3),
        ("1 / 0 if 0 else 2 if 1 else 3", 2),
        ("2 * 3 ** 2 + 0 ** 0", 19),
        ("-2 ** 2 + (-2) ** 3", -12),
        ("2 ** 62 / 2 ** (2 ** 2) - (1 << 58) + (-1) ** 1G + (-1) ** (8G + 1)", 0),
        ("3 in 0..4 and 4 not in 0..4 and 4 in 0..=4", 1),
        ("1 + 1 in [5] + [2]", 1),
        ("not 3 in 0..8 by 2", 1),
        ("1G in 0..1 << 40", 1),
        ("([1, 2] in [[2, 1], 1..3]) + ([1] in [1, [1, 2]]) * 2 + (1 in [])", 1),
        ("sum(r for r in 0..8 if r in 2..4 or r not in 0..7)", 12),
        ("0xff + 0b101 + 1_000", 1260),
        ("2K + 1M + 1G", 2048 + (1 << 20) + (1 << 30)),
        ("log2(8) * 10 + log2(15)", 33),
        ("ceil_log2(1) + ceil_log2(8) * 10 + ceil_log2(9)", 34),
        ("popcount(0b1011) + abs(-4)", 7),
        ("min(3, 1, 2) * 10 + max(k * k for k in -3..2)", 19),
        ("sum(1..=4) + sum([]) + sum(5..2)", 10),
        ("sum(a * b for a in 0..4 if a != 2, b in 0..a)", 9),
        ("[[1, 2], [3, 4]][1][0]", 3),
        ("sum([5, 6, 7, 8][1..]) + len([5, 6, 7][..=1])", 23),
        ("reverse(3..7)[0] + (10..20)[2]", 18),
        ("len(input[0]) * 10 + len(input[0][1..3])", 42),
    ] {
        assert_eq!(value_after("", expression), expected, "{expression}");
    }
}

#[test]
fn undefined_arithmetic_is_an_error() {
    let least = "(-0x7fffffffffffffff - 1)";
    for expression in [
        "1 % 0".to_owned(),
        "1 << -1".into(),
        "1 << 64".into(),
        "3 << 62".into(),
        "log2(0)".into(),
        "min([])".into(),
        "0..=0x7fffffffffffffff".into(),
        format!("-{least}"),
        format!("abs({least})"),
        format!("{least} / -1"),
    ] {
        let faults = body(&format!("let it = {expression}")).unwrap_err();
        assert_eq!(faults[0].code, Code::Arithmetic, "{expression}");
    }
}

#[test]
fn a_routine_sees_the_names_above_its_definition() {
    assert_eq!(value_after("let a = 1; let f(x) = x + a; let a = a + 10", "f(100) + a"), 112);
    assert_eq!(value_after("let a = 1; { let a = 2 }; for a in 5..6 { }", "a"), 1);
    assert_eq!(value_after("let f(a, b) = a * 10 + b", "f(f(1, 2), f(3, 4))"), 154);
}

#[test]
fn recursion_keeps_the_callers_variables() {
    let fibonacci = "let f(n) = n if n < 2 else f(n - 1) + f(n - 2)";
    assert_eq!(value_after(fibonacci, "f(15)"), 610);
    let in_a_loop = "let f(n) = 1 + sum(f(k) * k for k in 0..n)";
    assert_eq!(value_after(in_a_loop, "f(4)"), 24);
    let through_an_inner_procedure = "procedure outer(n) {
        let twice = 2 * n
        procedure inner(m) { if m > 0 { outer(m - 1) }; require m == n and twice == 2 * n }
        inner(n); inner(n)
    }; outer(4)";
    body(through_an_inner_procedure).unwrap();
}

#[test]
fn a_signature_needs_no_evaluation() {
    let source = "# Not this.\n\n# Adds.\n# More.\n\
        algorithm a(nodes, gpus = 2 * nodes): reduce_scatter { ranks nodes * gpus }";
    let algorithm = parse(source).unwrap();
    let signature = algorithm.signature();
    assert_eq!(signature.collective, CollectiveKind::ReduceScatter);
    assert_eq!(signature.description, "Adds.");
    let defaults: Vec<_> = signature.parameters.iter().map(|it| it.default.as_deref()).collect();
    assert_eq!(defaults, [None, Some("2 * nodes")]);

    assert_eq!(algorithm.evaluate(&[]).unwrap_err()[0].code, Code::Parameter);
    let arguments = [("nodes".to_owned(), 1.into()), ("nodes".to_owned(), 3.into())];
    assert_eq!(algorithm.evaluate(&arguments).unwrap().header.shape.ranks, 18);
}

//! `print`, and the values that `-D` gives.

use crate::{body, parse};
use msccl_compiler::Code;
use msccl_dsl::{Argument, limits};

fn printed(parameters: &str, statements: &str, arguments: &[(&str, &str)]) -> Vec<String> {
    let text = format!("algorithm test({parameters}): alltoall {{\n{statements}\n}}");
    let arguments = arguments.iter().map(|(name, it)| (name.to_string(), it.parse().unwrap()));
    let evaluation = parse(&text).unwrap().run(&arguments.collect::<Vec<_>>());
    evaluation.printed.into_iter().map(|it| it.message).collect()
}

#[test]
fn every_kind_of_value_is_printed_up_to_a_fault() {
    let statements = r#"print(input, [1, [0..2]]); scratch s[2][3]
        for r in 0..2 { print("rank {r} has", s[r][1][1..], input[r][0] + input[3][r]) }
        print(k * 2 for k in 0..3); print(); require 0; print(1)"#;
    let expected = [
        "input = input, [1, [0..2]] = [1, [0..2]]",
        "rank 0 has s[r][1][1..] = s[0][1][1..3], input[r][0] + input[3][r] = input[0][0] + input[3][0]",
        "rank 1 has s[r][1][1..] = s[1][1][1..3], input[r][0] + input[3][r] = input[1][0] + input[3][1]",
        "[0, 2, 4]",
        "",
    ];
    assert_eq!(printed("ranks = 4", statements, &[]), expected);
}

#[test]
fn output_is_bounded() {
    let lines =
        printed("ranks = 4", "let all = reverse(0..1M); for k in 0..5000 { print(all) }", &[]);
    assert_eq!(lines.len(), limits::PRINTED_LINES + 1);
    assert!(lines[0].len() < 1100 && lines[0].ends_with(", ...]"), "{}", lines[0]);
    assert_eq!(lines.last().unwrap(), "only 1000 lines are printed");
}

#[test]
fn print_is_not_reserved() {
    for statements in [
        "let print = output[0][0]; print = input[0][0]",
        "scratch print; print[0] = input[0][0]",
        "procedure print(r) { output[r][0] = input[0][0] }; print(1)",
        "let print(r) = output[r][0]; print(1) = input[0][0]",
    ] {
        assert_eq!(body(statements).unwrap().assignments.len(), 1, "{statements}");
    }
    assert_eq!(body("let x = \"text\"").unwrap_err()[0].code, Code::Type);
}

#[test]
fn parameters_take_lists() {
    let (parameters, statements) = ("order = [0, 1], ranks = len(order)", "print(order, ranks)");
    assert_eq!(printed(parameters, statements, &[]), ["order = [0, 1], ranks = 2"]);
    assert_eq!(
        printed(parameters, statements, &[("order", "2,0,1")]),
        ["order = [2, 0, 1], ranks = 3"]
    );
    for (text, value) in [
        ("-3", "-3"),
        (" +4K ", "4096"),
        ("7,", "[7]"),
        ("[]", "[]"),
        ("[0x10], [1, -2]", "[[16], [1, -2]]"),
    ] {
        assert_eq!(text.parse::<Argument>().unwrap().to_string(), value);
    }
    for text in
        ["", "x", "1 2", "[1", "1,,2", "1.5", "9999999999999999999", "1#", &"[".repeat(9999)]
    {
        assert!(text.parse::<Argument>().is_err(), "{text}");
    }
    let algorithm = parse("algorithm a(ranks): alltoall {}").unwrap();
    let faults = algorithm.evaluate(&[("ranks".into(), "1,2".parse().unwrap())]).unwrap_err();
    assert_eq!(faults[0].message, "expected a number, found a list of 2 items");
}

//! One run reports every independent fault of syntax and names, and no echo of one.

use crate::parse;
use msccl_compiler::Code;

/// The line and code of each fault.
fn faults(text: &str) -> Vec<(usize, Code)> {
    let line = |offset: u32| 1 + text[..offset as usize].matches('\n').count();
    parse(text).unwrap_err().iter().map(|it| (line(it.labels[0].span.start), it.code)).collect()
}

#[test]
fn each_broken_statement_is_one_fault() {
    let text = "let half(n) = n / / 2
        algorithm a(ranks = 4): allgather {
            let order = [0, 1 2,
                3
            ]
            for r 0..ranks {
                output[r][half(r)] = input[order[r]
                output[r] = inptu[r]
            }
            if ranks = 2 { output[0] = } else { output[1] = input[é] }
            output[0] == input[0]
            print(\"open)
        }";
    let syntax = [1, 3, 6, 7, 10, 11, 12].map(|line| (line, Code::Syntax));
    let mut expected = syntax.to_vec();
    expected.insert(4, (8, Code::UnknownName));
    for text in [text.to_owned(), text.replace('\n', "\r\n")] {
        assert_eq!(faults(&text), expected);
    }
}

#[test]
fn a_broken_first_line_leaves_the_body_to_be_read() {
    let text = "algorithm a(ranks = ): allgather {\n let r = ranks +* 1\n output[r] = other\n}";
    assert_eq!(faults(text), [(1, Code::Syntax), (2, Code::Syntax), (3, Code::UnknownName)]);
}

#[test]
fn a_missing_or_extra_brace_is_one_fault() {
    let open = "algorithm a(ranks = 2): allgather {\n for r in 0..2 {\n let x = y\n let z = 1";
    assert_eq!(faults(open), [(3, Code::UnknownName), (4, Code::Syntax)]);
    let early = "algorithm a(ranks = 2): allgather {\n }\n output[0] = 1\n output[1] = 1\n}";
    assert_eq!(faults(early), [(3, Code::Syntax)]);
    for slip in ["", "{ let x = [1 }", "{ let x = [{1]", "\" {"] {
        let text = format!(
            "algorithm a(ranks = 2): allgather {slip}\n chunks 1\n let y = 1\n chunks 1\n}}"
        );
        assert_eq!(faults(&text).len(), 1, "{slip}");
    }
}

#[test]
fn every_unknown_name_of_an_expression_is_reported() {
    for statement in
        ["let x = f(a, g(b)) + c", "p(a, [b for k in c], d[0])", "let x = f(a + b for k in g(c))"]
    {
        let text = format!("algorithm t(ranks = 2): allgather {{ {statement} }}");
        assert_eq!(faults(&text), [(1, Code::UnknownName); 5], "{statement}");
    }
}

#[test]
fn a_missing_import_hides_no_syntax_error_and_blames_no_name() {
    let text = "import absent\nalgorithm a(ranks = 2): allgather {\n its_procedure(1)\n let = 1\n}";
    assert_eq!(faults(text), [(1, Code::Import), (4, Code::Syntax)]);
}

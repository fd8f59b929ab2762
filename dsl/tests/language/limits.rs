//! Every source ends in a dataflow or a diagnostic.

use crate::{body, evaluate};
use msccl_compiler::Code;
use msccl_dsl::limits;

#[test]
fn what_is_too_deep_or_too_large_is_refused() {
    let many = |text: &str| text.repeat(10_000);
    for statements in [
        format!("let x = {}1{}", many("("), many(")")),
        format!("let x = {}", many("[")),
        many("if 1 {"),
        format!("let x = {}1", many("-")),
        format!("let x = {}1", many("not 1 + ")),
        format!("for {}k in 0..1 {{ }}", many("k in 0..1, ")),
        format!("scratch cube{}", many("[1]")),
        "procedure p() { p() }; p()".into(),
        "let wrap(x, n) = x if n == 0 else wrap([x], n - 1); let x = wrap(0, 100)".into(),
        "for k in 0.. { }".into(),
        "let x = sum(0..1G)".into(),
        "let x = reverse(0..100M)".into(),
        "scratch huge[1M][1M][1M][1M]".into(),
        "for k in 0..1M { scratch one }".into(),
        "chunks 1M; for k in 0..1M { output[0] = input[0] }".into(),
        "chunks 1G".into(),
        "instances 64K".into(),
        " ".repeat(limits::SOURCE_BYTES),
    ] {
        let faults = body(&statements).unwrap_err();
        assert_eq!(faults[0].code, Code::Limit, "{statements:.40}: {}", faults[0]);
    }
    assert_eq!(evaluate("import \"next\"").unwrap_err()[0].code, Code::Limit);
}

#[test]
fn long_flat_text_is_no_deeper_than_short() {
    let many = |text: &str| text.repeat(5_000);
    body(&format!("require 0{} == 5000", many(" + 1"))).unwrap();
    body(&format!("require {}1", many("0 if 0 else "))).unwrap();
    body(&format!("{}{{ }}", many("if 0 { } else "))).unwrap();
    body(&format!("require len(input[0]{}) == 4", many("[..]"))).unwrap();
}

#[test]
fn the_deepest_allowed_recursion_fits_the_stack() {
    let level = "0 or 1 and 1 == 0 | 0 ^ 1 & 1 << 0 + 0 * sum(";
    let depth = limits::NESTING - 2;
    let nested = format!("{}f(n - 1){}", level.repeat(depth), " for k in 0..1)".repeat(depth));
    let source = format!("let f(n) = 0 if n == 1 else {nested}");
    body(&format!("{source}\nrequire f({})", limits::CALL_DEPTH)).unwrap();
}

#[test]
fn damaged_sources_never_panic() {
    let source = "let twice(x) = x << 1
        algorithm a(ranks = 3, root = 1): custom { chunks 2 -> twice(2); sizes ..=1K; protocol LL
        scratch s[2][ranks - 1]; procedure p(a, b) { channel 1; a = b }
        for r in reverse(0..ranks), k in [0, 1] if not k > r { p(s[r][k], input[r][..]) }
        if min(1, 2) { output[0][1..3] = sum(s[r][0] for r in 0..2) } else { require 0, \"{ranks}é\" }
        ensure output[0][1..3] == input[0] + input[1] }";
    evaluate(source).unwrap();
    let tokens: Vec<&str> = source.split_inclusive(|c: char| !c.is_alphanumeric()).collect();
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..3000 {
        let mut damaged = tokens.clone();
        for _ in 0..random.usize(1..3) {
            let (at, other) = (random.usize(..damaged.len()), tokens[random.usize(..tokens.len())]);
            damaged[at] = if random.bool() { other } else { "" };
        }
        let damaged = damaged.concat();
        for fault in evaluate(&damaged).err().unwrap_or_default() {
            assert!(!fault.message.contains("expected ,"), "{damaged}");
            for span in fault.labels.iter().map(|label| label.span) {
                let bytes = span.start as usize..span.start as usize + usize::from(span.len);
                assert!(damaged.get(bytes).is_some(), "{damaged}: {fault}");
            }
        }
    }
}

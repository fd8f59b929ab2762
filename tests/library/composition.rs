//! Algorithms that call imported ones.

use crate::{assert_refused, builtin};
use msccl::{Call, CollectiveKind, Emit, Form, Format, Machine, Schedule, Source};

/// `called` is imported, and `body` is that of a `collective` on 4 ranks.
fn composed(called: &str, collective: &str, body: &str) -> msccl::Result<Schedule> {
    let imports: String = called.split(' ').map(|name| format!("import {name}\n")).collect();
    let text = format!("{imports}algorithm composed(ranks = 4): {collective} {{\n{body}\n}}");
    Source::from_text("composed.msccl", &text).load()
}

/// The listing without its name.
fn steps(schedule: &Schedule) -> String {
    let listing = schedule.emit(&Emit::new(Format::Listing).form(Form::Written)).unwrap().text();
    listing.split_once("\nprogram").unwrap().1.to_owned()
}

#[test]
fn a_call_of_a_built_in_compiles_to_that_built_in_and_serves_a_multiple_of_its_chunks() {
    for name in
        msccl::builtins().filter(|it| it.collective != CollectiveKind::Custom).map(|it| it.name)
    {
        let own = builtin(name, 4);
        let (kind, chunks) = (own.collective(), own.proved().header().shape.segment_chunks);
        let root = if kind.is_rooted() { "root 0" } else { "" };
        let call = |chunks| {
            let body = format!("{root}\nchunks {chunks}\n{name}(input, output)");
            composed(name, kind.name(), &body).unwrap_or_else(|fault| panic!("{name}: {fault}"))
        };
        assert_eq!(steps(&call(chunks)), steps(&own), "{name}");
        call(3 * chunks);
    }
}

#[test]
fn a_reduce_scatter_and_an_all_gather_are_as_fast_as_the_all_reduce() {
    let machine = Machine::find("dgx-h100").unwrap();
    let time_us =
        |it: &Schedule| machine.select(&Call::of(it)).unwrap().simulate(64 << 20).unwrap().time_us;
    let whole = time_us(&builtin("allreduce_allpairs", 4));
    for shares in ["scratch shares", "let shares = [output[r][r] for r in 0..ranks]"] {
        let body = format!(
            "chunks ranks; {shares}; reducescatter_direct(input, shares); allgather_direct(shares, output)"
        );
        let halves = time_us(
            &composed("reducescatter_direct allgather_direct", "allreduce", &body).unwrap(),
        );
        assert!(halves < 1.01 * whole, "{shares}: {halves} against {whole}");
    }
}

#[test]
fn a_call_takes_some_ranks_parameters_and_one_buffer_for_both_sides() {
    let backwards = "root 3; broadcast_ring(input, [output[r] for r in reverse(0..ranks)])";
    composed("broadcast_ring", "broadcast", backwards).unwrap();
    composed("reduce_tree", "reduce", "root 2; reduce_tree(input, output, root = 2)").unwrap();
    let two_nodes =
        composed("alltoall_two_step", "alltoall", "alltoall_two_step(input, output, gpus = 2)");
    let own = Source::open("alltoall_two_step(nodes=2,gpus=2)").unwrap().load();
    assert_eq!(steps(&two_nodes.unwrap()), steps(&own.unwrap()));
    // Without a copy, this would overwrite shares before they are sent.
    let in_place = "for r in 0..ranks { output[r] = input[r] }; alltoall_direct(output, output)";
    composed("alltoall_direct", "alltoall", in_place).unwrap();
}

#[test]
fn a_file_s_algorithm_composes_others_and_hides_no_name() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name).to_str().unwrap().to_owned();
    let inner = "import allgather_ring\nalgorithm spread(ranks): allgather { allgather_ring(input, output) }";
    std::fs::write(path("inner.msccl"), inner).unwrap();
    let load = |before: &str, call: &str| {
        let text = format!(
            "{before}\nimport \"inner.msccl\"\nalgorithm outer(ranks = 4): allgather {{ {call} }}"
        );
        Source::from_text(&path("outer.msccl"), &text).load()
    };
    assert_eq!(
        steps(&load("", "spread(input, output)").unwrap()),
        steps(&builtin("allgather_ring", 4))
    );
    load("procedure spread() { for r in 0..4, p in 0..4 { output[p][r] = input[r] } }", "spread()")
        .unwrap();
}

#[test]
fn a_call_that_does_not_fit_is_refused_with_its_cause() {
    for (call, cause) in [
        ("allreduce_ring(input)", "takes an input and an output"),
        ("allreduce_ring(input, output, rank = 4)", "has no parameter `rank`"),
        ("allreduce_ring(input, output, ranks = 4, ranks = 4)", "given twice"),
        ("allreduce_ring(input, output, ranks = 2)", "`allreduce_ring` is for 2 ranks"),
        ("allreduce_ring(input, output, ranks = input[0])", "expected a number or a list"),
        ("allreduce_ring(input[0], output)", "expected a buffer or a list of places"),
        ("allreduce_ring(input, [])", "at least one rank"),
        ("allreduce_ring(input, [output[0], output[0]])", "one place on each of its ranks"),
        ("allreduce_ring([input[0], input[1]], [output[1], output[0]])", "the same ranks"),
        (
            "allreduce_ring(input, [output[r] for r in 0..3])",
            "input of `allreduce_ring` must be a multiple of 3 chunks",
        ),
        ("scratch s[2]; allreduce_ring(input, s)", "output of `allreduce_ring` must be 4 chunks"),
        ("allreduce_ring(input, input)", "the input cannot be written"),
        ("scratch s[4]; allreduce_ring(s, output)", "`s[0][0]` is read before"),
        ("allreduce_ring(input, [output[0], output[1]])", "msccl::wrong_result"),
        ("let x = allreduce_ring(input, output)", "has no value"),
    ] {
        assert_refused(
            composed("allreduce_ring", "allreduce", &format!("chunks 4; {call}")),
            cause,
        );
    }
    assert_refused(composed("allreduce_rnig", "allreduce", ""), "did you mean `allreduce_ring`");
}

//! What lowering refuses, and what it leaves to the verifier.

use crate::flows::{self, Flow, input, output, scratch};
use crate::instances;
use msccl_compiler::{
    Code, Collective, Diagnostic, Hints, LowerOptions, Placement, Rank, Span, lower, replicate,
    verify,
};

fn broadcast() -> Flow {
    Flow::new(Collective::Broadcast { root: Rank(0) }, 3, 2)
}

fn refusal(flow: &Flow, options: &LowerOptions) -> Diagnostic {
    let mut faults = lower(&flow.dataflow, Placement::InPlace, options).unwrap_err();
    assert_eq!(faults.len(), 1);
    faults.remove(0)
}

#[track_caller]
fn assert_refused(flow: &Flow, spans: &[Span], text: &str) {
    let fault = refusal(flow, &instances(1));
    assert_eq!(fault.to_string(), text);
    assert_eq!(fault.labels.iter().map(|label| label.span).collect::<Vec<_>>(), spans);
}

#[test]
fn a_chunk_that_does_not_exist() {
    let cases = [
        (output(3, 0), "output[3][0] does not exist: there are 3 ranks"),
        (output(1, 1), "output[1][2] does not exist: the output of rank 1 has 2 chunks"),
        (input(1, 0), "input[1][0] does not exist: the input of rank 1 has 0 chunks"),
        (
            scratch(1, u32::MAX),
            "scratch[1][4294967295] does not exist: the scratch of rank 1 has 1024 chunks",
        ),
    ];
    for (source, text) in cases {
        let mut flow = broadcast();
        let span = flow.set_range(output(0, 0), &[source], 2);
        assert_refused(&flow, &[span], &format!("msccl::out_of_bounds: {text}"));
    }
}

#[test]
fn an_unwritten_output_is_not_its_aliased_input() {
    let mut flow = broadcast();
    let spans = [1, 2].map(|rank| flow.set(output(rank, 1), &[output(0, 1)]));
    let text = "msccl::uninitialized: output[0][1] is read before anything is written to it";
    assert_refused(&flow, &spans[..1], text);
}

#[test]
fn hints_that_clash() {
    let hints = |block, channel| Hints { block: Some(block), channel, instances: None };
    let cases = [
        (hints(4, None), [0, 2], "block 4 of rank 0 cannot send to both rank 1 and rank 2"),
        (hints(4, Some(1)), [1, 2], "block 4 of rank 1 cannot use both channel 0 and channel 1"),
        (
            hints(5, Some(0)),
            [0, 1],
            "blocks 4 and 5 cannot both send from rank 0 to rank 1 on channel 0",
        ),
    ];
    for (second_hints, [from, to], text) in cases {
        let mut flow = broadcast();
        flow.set(output(0, 0), &[input(0, 0)]);
        flow.hints = hints(4, Some(0));
        let first = flow.set(output(1, 0), &[output(0, 0)]);
        flow.hints = second_hints;
        let second = flow.set(output(to, 1), &[output(from, 0)]);
        assert_refused(&flow, &[first, second], &format!("msccl::connection: {text}"));
    }
}

#[test]
fn counts_past_the_limits() {
    let mut flow = broadcast();
    flow.hints.block = Some(0);
    flow.set(output(1, 0), &[input(0, 0)]);
    assert_eq!(refusal(&flow, &instances(0)).code, Code::Shape);
    assert_eq!(refusal(&flow, &instances(129)).code, Code::Limit);
    assert_eq!(refusal(&flow, &instances(u16::MAX)).code, Code::Limit);
    assert_eq!(refusal(&flow, &LowerOptions { instances: 1, block_budget: 0 }).code, Code::Limit);

    flow.hints.instances = Some(257);
    flow.set(output(1, 1), &[input(0, 1)]);
    flow.hints.instances = Some(256);
    let span = flow.set(output(2, 0), &[input(0, 0)]);
    assert_refused(
        &flow,
        &[span],
        "msccl::limit: a chunk needs 65792 parts, and the limit is 65535",
    );

    let ring = lower(&flows::ring_allreduce(4), Placement::InPlace, &instances(1)).unwrap();
    assert_eq!(replicate(&ring, 0).unwrap_err()[0].code, Code::Shape);
    assert_eq!(replicate(&ring, u16::MAX).unwrap_err()[0].code, Code::Limit);
}

fn verdict(flow: &Flow, placement: Placement) -> Vec<(Code, Span)> {
    let program = lower(&flow.dataflow, placement, &instances(1)).unwrap();
    let faults = verify(program.into(), placement).err().unwrap_or_default();
    faults.iter().map(|fault| (fault.code, fault.labels[0].span)).collect()
}

#[test]
fn a_wrong_result_is_reported_at_its_assignment() {
    let mut flow = Flow::new(Collective::AllReduce, 2, 1);
    flow.set(output(0, 0), &[input(0, 0), input(1, 0)]);
    let span = flow.set(output(1, 0), &[output(0, 0), input(1, 0)]);
    for placement in Placement::ALL {
        assert_eq!(verdict(&flow, placement), [(Code::WrongResult, span)]);
    }
}

#[test]
fn a_write_to_an_input_is_wrong_out_of_place_and_spares_the_output_in_place() {
    let mut flow = Flow::new(Collective::AllReduce, 2, 1);
    flow.set(output(0, 0), &[input(0, 0), input(1, 0)]);
    let span = flow.set(input(0, 0), &[input(1, 0)]);
    flow.set(output(1, 0), &[output(0, 0)]);
    assert_eq!(verdict(&flow, Placement::OutOfPlace), [(Code::ClobberedInput, span)]);
    assert_eq!(verdict(&flow, Placement::InPlace), []);
}

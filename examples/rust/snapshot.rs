//! Keeps a schedule's plan under review: a change to it shows as a diff of the snapshot.
//!
//! `cargo test --test snapshot`, and `cargo insta review` to accept a change.

use msccl::{Emit, Form, Format, Placement, Source};

#[test]
fn the_plan_is_the_one_that_was_reviewed() -> msccl::Result<()> {
    let source = Source::open("examples/two_level.msccl")?.define("nodes", 2).define("gpus", 4);
    let emit = Emit::new(Format::ShortListing).form(Form::Written).placement(Placement::OutOfPlace);
    insta::assert_snapshot!("two_level_2x4", source.load()?.emit(&emit)?.text());
    Ok(())
}

//! Loading, checking and emitting.

use crate::{assert_refused, builtin, printed};
use msccl::{Code, Emit, Error, Form, Format, Machine, Placement, Severity, Source, Target};

const GATHERING: &str = "import \"size.msccl\"
algorithm gathering(ranks = size): allgather {
    for r in 0..ranks, p in 0..ranks { output[p][r] = input[r] }
}";

#[test]
fn a_schedule_stays_what_was_proved_when_its_files_change() {
    let folder = tempfile::tempdir().unwrap();
    let (main, import) = (folder.path().join("main.msccl"), folder.path().join("size.msccl"));
    std::fs::write(&main, GATHERING).unwrap();
    std::fs::write(&import, "let size = 2").unwrap();
    let open = || Source::open(main.to_str().unwrap()).unwrap().load().unwrap();
    let schedule = open();
    std::fs::write(&import, "let size = 3").unwrap();
    assert_eq!(open().ranks(), 3);
    drop(folder);

    // XML and a larger machine both compile the source again.
    for format in [Format::Json, Format::Xml(Target::Rccl)] {
        let text = schedule.emit(&Emit::new(format)).unwrap().text();
        assert_eq!(Source::from_text("emitted", &text).load().unwrap().ranks(), 2);
    }
    assert_eq!(schedule.filling(&Machine::find("dgx1").unwrap()).unwrap().ranks(), 8);
    assert_eq!(schedule.ranks(), 2);
}

#[test]
fn a_size_that_was_set_is_kept_on_any_machine() {
    let machine = Machine::find("dgx-h100:2").unwrap();
    let ring = Source::open("allreduce_ring").unwrap();
    assert_eq!(ring.load_on(&machine).unwrap().ranks(), 16);
    assert_eq!(ring.define("ranks", 3).load_on(&machine).unwrap().ranks(), 3);
}

#[test]
fn a_rejection_has_typed_diagnostics_and_a_page() {
    let wrong = "algorithm wrong(ranks = 2): allreduce {\n    for r in 0..ranks { output[r] = input[r] }\n}";
    let Err(Error::Rejected(rejection)) = Source::from_text("wrong.msccl", wrong).load() else {
        panic!("it should be rejected")
    };
    let fault = &rejection.diagnostics()[0];
    assert_eq!((fault.code, fault.severity), (Code::WrongResult, Severity::Error));
    assert_eq!((&*fault.labels[0].file, fault.labels[0].line), ("wrong.msccl", 2));
    assert!(fault.to_string().contains("output[r] = input[r]"), "{fault}");
    assert!(rejection.view().to_string().contains("msccl::wrong_result"));
}

#[test]
fn emit_gives_what_the_command_writes() {
    let ring = builtin("allreduce_ring", 4);
    for (emit, options) in [
        (Emit::new(Format::Listing), ""),
        (
            Emit::new(Format::Json).form(Form::Direct).placement(Placement::InPlace),
            "--json --form direct --in-place",
        ),
        (Emit::new(Format::Xml(Target::Rccl)), "--target rccl"),
    ] {
        let written = printed(&[], &format!("compile allreduce_ring -D ranks=4 {options}"));
        assert_eq!(ring.emit(&emit).unwrap().text(), written, "{options}");
    }
}

#[test]
fn xml_warns_that_it_loses_stages() {
    let warnings = |setting: &str, format| {
        let text =
            format!("algorithm copy(ranks = 1): allreduce {{ {setting}; output[0] = input[0] }}");
        let emit = Emit::new(format).placement(Placement::OutOfPlace);
        let artifact = Source::from_text("copy", &text).load().unwrap().emit(&emit).unwrap();
        artifact.warnings.into_iter().map(|it| it.message).collect::<Vec<_>>()
    };
    for target in [Target::Native, Target::Rccl] {
        assert_eq!(
            warnings("stages 4", Format::Xml(target)),
            ["MSCCL XML cannot say `stages 4`, so it is lost"]
        );
        assert_eq!(warnings("stages 1", Format::Xml(target)), [""; 0]);
    }
    assert_eq!(warnings("stages 4", Format::Json), [""; 0]);
}

#[test]
fn wrong_usage_is_an_error_and_no_panic() {
    let ring = || Source::open("allreduce_ring").unwrap();
    assert_refused(Source::open("allreduce_rnig"), "did you mean `allreduce_ring`");
    assert_refused(ring().define("rnaks", 4).load(), "did you mean `ranks`");
    assert_refused(ring().instances(0).load(), "at least 1 instance");
    let in_place = ring().for_placement(Placement::InPlace).load().unwrap();
    let emit = Emit::new(Format::Json).placement(Placement::OutOfPlace);
    assert_refused(in_place.emit(&emit), "serves no out-of-place calls");
}

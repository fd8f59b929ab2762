//! Schedules that other people and tools wrote get the verdicts in the corpus's `expected.tsv`.

use msccl_compiler::{Diagnostic, Schedule, Sources, xml};
use std::path::PathBuf;

fn read(file: &str) -> String {
    let corpus = PathBuf::from(std::env::var_os("MSCCL_CORPUS").expect("MSCCL_CORPUS is set"));
    std::fs::read_to_string(corpus.join(file)).unwrap_or_else(|error| panic!("{file}: {error}"))
}

fn prove(file: &str) -> Result<Schedule, Vec<Diagnostic>> {
    let (text, mut sources) = (read(file), Sources::default());
    let (program, _) = xml::read(&text, sources.add(file, &*text), xml::ReadOptions::default())?;
    Schedule::prove([program], sources)
}

#[test]
#[ignore = "needs MSCCL_CORPUS"]
fn corpus_files_get_their_verdicts() {
    let table = read("expected.tsv");
    let rows: Vec<Vec<&str>> = table.lines().skip(1).map(|row| row.split('\t').collect()).collect();
    assert!(!rows.is_empty());
    let mut surprises = Vec::new();
    for row in rows {
        let (file, expected) = (row[0], row[1]);
        let found = prove(file).err().unwrap_or_default();
        let listed = |fault: &Diagnostic| expected.split(',').any(|it| it == fault.code.name());
        if if found.is_empty() { expected != "ok" } else { !found.iter().any(listed) } {
            surprises.push(format!("{file}: expected {expected}, found {found:#?}"));
        }
    }
    assert!(surprises.is_empty(), "{}", surprises.join("\n"));
}

#[test]
#[ignore = "needs MSCCL_CORPUS"]
fn corpus_all_pairs_needs_room_for_its_first_send() {
    let schedule = prove("rccl/allreduce-allpairs-8n-simple.xml").unwrap();
    let proof = &schedule.proofs()[0];
    assert_eq!(proof.fifo_depth(), 8);
    assert!(proof.ends_with_fifos(4, 2));
    assert!(!proof.ends_with_fifos(3, 2));
}

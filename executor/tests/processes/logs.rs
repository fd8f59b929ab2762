//! What the log says, and that no setting of NCCL's stops a job.

use crate::*;

#[test]
fn any_debug_level_starts_and_lines_name_their_communicator() {
    on_ranks(2, |me| {
        for (level, warns, informs) in [
            ("ERROR", 0, false),
            ("off", 0, false),
            ("WARNING", 0, false),
            ("0", 0, false),
            ("DEBUG", 0, true),
            ("loud", 1, false),
        ] {
            let file = format!("{level}{}.log", me.rank);
            let options = || options(&[("NCCL_DEBUG", level), ("NCCL_DEBUG_FILE", &file)]);
            drop(options());
            let comm = me.join(level, &options()).unwrap();
            small_sum(&comm.split(Some(me.rank as u32), 0).unwrap().unwrap(), 5).unwrap();
            let log = std::fs::read_to_string(&file).unwrap();
            assert_eq!(
                (log.matches("MSCCL WARN").count(), log.contains("MSCCL INFO")),
                (warns, informs),
                "{log}"
            );
            if informs {
                let name = |ranks: &str| {
                    let line =
                        log.lines().find(|it| it.contains(&format!("of {ranks} on cpu"))).unwrap();
                    line.split(' ').skip_while(|&it| it != "comm").nth(1).unwrap().to_owned()
                };
                let names = comm.share((name("2"), name("1"))).unwrap();
                assert!(
                    names[0].0 == names[1].0
                        && names[0].1 != names[1].1
                        && names[0].0 != names[0].1
                );
            }
        }
    });
}

#[test]
fn a_log_file_that_cannot_be_opened_leaves_the_log_on_standard_error() {
    let printed = on_ranks(1, |me| {
        let options = options(&[
            ("NCCL_DEBUG", "INFO"),
            ("NCCL_DEBUG_FILE", "absent/log"),
            ("NCCL_GRAPH_MIXING_SUPPORT", "yes"),
        ]);
        small_sum(&me.join("id", &options).unwrap(), 5).unwrap();
    });
    for part in [
        "NCCL_DEBUG_FILE: cannot open `absent/log`",
        "`yes` is not a number",
        "MSCCL INFO allreduce",
    ] {
        assert_eq!(printed.matches(part).count(), 1, "{printed}");
    }
}

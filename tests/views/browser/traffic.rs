//! The bytes between ranks.

use super::{cell, pixels, view};

#[test]
#[ignore = "needs Chromium"]
fn traffic_shows_the_nodes_and_what_crosses_the_network() {
    let mut tab = view("alltoall_two_step -D nodes=4 -D gpus=8 --bytes 32M");
    // Each rank sends 24 chunks of 1M to other nodes, and 28 to the other GPUs of its own.
    assert_eq!(tab.text("#traffic-total"), "768 MiB of 1.63 GiB cross the network between 4 nodes");
    let sides = tab.ask("byId('traffic').width + byId('traffic').height - 98").as_u64().unwrap();
    let borders = pixels(&mut tab, "traffic", "text");
    assert!(borders.abs_diff(3 * sides) < 30, "{borders} pixels, and sides of {sides}");
    for (place, title) in [
        ([1, 9], "8 MiB from rank 1 to rank 9, over the network"),
        ([1, 2], "4 MiB from rank 1 to rank 2, within a node"),
        ([1, 10], "No bytes from rank 1 to rank 10"),
    ] {
        tab.click("#traffic", &cell("traffic", place, [32, 32]));
        assert_eq!(tab.text("#detail-title"), title);
    }
    assert_eq!(pixels(&mut view("alltoall_direct"), "traffic", "text"), 0);
}

#[test]
#[ignore = "needs Chromium"]
fn a_cell_lists_the_transfers_that_move_its_bytes_and_no_others() {
    for (form, expected) in [
        ("direct", &["output[3] = r3.input[0]"][..]),
        ("staged", &["send(r0", "output[3] = recv(r3"]),
    ] {
        let mut tab = view(&format!("gather_direct --bytes 64M --form {form}"));
        tab.click("#traffic", &cell("traffic", [3, 0], [8, 8]));
        assert_eq!(tab.text("#detail-title"), "8 MiB from rank 3 to rank 0, within a node");
        let rows = tab.texts("#detail td:last-child");
        assert_eq!(rows.len(), expected.len(), "{rows:?}");
        for (row, start) in rows.iter().zip(expected) {
            assert!(row.starts_with(start) && row.lines().count() == 1, "{row}");
        }
    }
}

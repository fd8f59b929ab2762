//! The tables of the reports' text.

use std::fmt::Write;

/// A line for each row, in columns that are each as wide as their widest cell.
pub fn table(rows: &[impl AsRef<[String]>]) -> String {
    let cells = |column| rows.iter().filter_map(move |row| row.as_ref().get(column));
    let width = |column: usize| cells(column).map(|cell: &String| cell.chars().count()).max();
    let widths: Vec<usize> = (0..).map_while(width).collect();
    let mut text = String::new();
    for row in rows {
        let padded =
            row.as_ref().iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  "));
        writeln!(text, "{}", padded.collect::<String>().trim_end())
            .expect("a string takes any text");
    }
    text
}

//! Counts as a table of text, as `numpy.savetxt`, pandas and spreadsheets write it.
//!
//! Titles and labels may stand round the table. Within it every cell must be a number, and the table
//! must be square, so a row or column that is wrongly kept or dropped shows as an error.

use std::collections::BTreeSet;

/// Of delimiters that fit equally the first is taken, since a file with semicolons may have commas
/// in its numbers.
const DELIMITERS: [u8; 5] = *b"\t;|, ";

struct Row {
    line: u64,
    cells: Vec<String>,
}

pub fn read(text: &str) -> Result<Vec<Vec<f64>>, String> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let tables = DELIMITERS.into_iter().rev().map(|delimiter| rows_of(&text, delimiter));
    let fit = |rows: &Vec<Row>| {
        let split = rows.iter().filter(|row| row.cells.len() > 1 && row.has_number()).count();
        (split, rows.iter().flat_map(|row| &row.cells).filter_map(|cell| number(cell)).count())
    };
    let rows = without_labels(tables.max_by_key(fit).expect("there are delimiters"))?;
    let are_all_decimal = rows.iter().flat_map(|row| &row.cells).all(|it| it.contains(['.', ',']));
    let read_cell = |line: u64, cell: &String| {
        let problem = match number(cell) {
            Some(number) if are_all_decimal || !may_have_thousands(cell) => return Ok(number),
            Some(_) => "may have decimals or thousands",
            None if cell.is_empty() => {
                return Err(format!("line {line} has an empty cell; write 0 for none"));
            }
            None => "is not a number",
        };
        Err(format!("`{cell}` on line {line} {problem}; write counts as plain digits"))
    };
    rows.iter()
        .map(|row| row.cells.iter().map(|cell| read_cell(row.line, cell)).collect())
        .collect()
}

/// The lines that are neither empty nor comments.
fn rows_of(text: &str, delimiter: u8) -> Vec<Row> {
    let mut reader = csv::ReaderBuilder::new()
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .from_reader(text.as_bytes());
    let row = |record: csv::StringRecord| {
        // Spaces line the columns up, so a run of them is one delimiter.
        let cells = record.iter().map(str::trim).filter(|it| delimiter != b' ' || !it.is_empty());
        let mut cells: Vec<_> = cells.map(str::to_owned).collect();
        cells.truncate(cells.iter().rposition(|cell| !cell.is_empty())? + 1);
        // A spreadsheet's `#DIV/0!` is no comment.
        let is_comment = cells[0] == "#" || cells[0].starts_with("# ");
        Some(Row { line: record.position()?.line(), cells }).filter(|_| !is_comment)
    };
    reader.records().map_while(Result::ok).filter_map(row).collect()
}

/// The rows that have a number, all equally long, without the columns that have none.
fn without_labels(mut rows: Vec<Row>) -> Result<Vec<Row>, String> {
    let first = rows.iter().position(Row::has_number).ok_or("it has no row of numbers")?;
    let heading = rows.drain(..first).next_back().map(|row| row.cells).unwrap_or_default();
    rows.retain(Row::has_number);
    let width = rows.iter().map(|row| row.cells.len()).max().unwrap_or(0);
    if let Some(short) = rows.iter().find(|row| row.cells.len() < width) {
        return Err(format!(
            "line {} has {} cells, and others {width}",
            short.line,
            short.cells.len()
        ));
    }

    let column = |index: usize| rows.iter().map(|row| row.cells[index].clone()).collect::<Vec<_>>();
    let has_number: Vec<_> = (0..width)
        .map(|index| rows.iter().any(|row| number(&row.cells[index]).is_some()))
        .collect();
    let labels: Vec<_> = (0..width).filter(|&index| !has_number[index]).map(column).collect();
    let keep_numbers = |cells: &mut Vec<String>| {
        let mut has_number = has_number.iter();
        cells.retain(|_| has_number.next() == Some(&true));
    };
    let mut receivers = heading.clone();
    keep_numbers(&mut receivers);
    let is_reordered = |senders: &Vec<String>| {
        *senders != receivers && BTreeSet::from_iter(senders) == BTreeSet::from_iter(&receivers)
    };
    if labels.iter().any(is_reordered) {
        return Err("its rows and its columns name the ranks in different orders".into());
    }
    rows.iter_mut().for_each(|row| keep_numbers(&mut row.cells));
    // A column that is empty may have lost its counts, which alone would make the table look too tall.
    let has_empty_column = labels.iter().any(|column| column.iter().all(String::is_empty));
    if !has_empty_column {
        drop_numbering(&mut rows, heading.len() > 1, !labels.is_empty());
    }
    Ok(rows)
}

/// pandas labels rows and columns with their numbers. Those can be told from counts only by the empty
/// corner between them, or if the table is not square with them and has no other labels on that side.
fn drop_numbering(rows: &mut Vec<Row>, has_heading: bool, has_labels: bool) {
    let (height, width) = (rows.len(), rows[0].cells.len());
    let numbers_columns = |skip| is_numbering(rows[0].cells.iter().skip(skip));
    let numbers_rows = |skip| is_numbering(rows.iter().skip(skip).map(|row| &row.cells[0]));
    let has_corner = height > 1 && number(&rows[0].cells[0]).is_none();
    let has_both = has_corner && numbers_columns(1) && numbers_rows(1);
    let has_column = !has_labels && height + 1 == width && numbers_rows(0);
    if has_both || (!has_heading && height == width + 1 && numbers_columns(0)) {
        rows.remove(0);
    }
    if has_both || has_column {
        rows.iter_mut().for_each(|row| drop(row.cells.remove(0)));
    }
}

/// From 0 or from 1.
fn is_numbering<'a>(cells: impl Iterator<Item = &'a String> + Clone) -> bool {
    let counts_from =
        |first: u32| (first..).zip(cells.clone()).all(|(rank, it)| number(it) == Some(rank.into()));
    counts_from(0) || counts_from(1)
}

impl Row {
    fn has_number(&self) -> bool {
        self.cells.iter().any(|cell| number(cell).is_some())
    }
}

/// With a decimal point or a decimal comma.
fn number(cell: &str) -> Option<f64> {
    cell.replacen(',', ".", 1).parse().ok().filter(|it: &f64| it.is_finite())
}

/// `1.000` is one in some countries and a thousand in others.
fn may_have_thousands(cell: &str) -> bool {
    cell.split_once(['.', ',']).is_some_and(|(_, rest)| rest.len() == 3)
}

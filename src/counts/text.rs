//! Counts as a table of text, as `numpy.savetxt`, pandas and spreadsheets write it.
//!
//! Titles, notes and labels may stand round the table. Within it every cell must be a number, and the
//! table must be square, so a row or column that is wrongly kept or dropped shows as an error.

/// Looked for in this order, since a file with semicolons may have commas in its numbers.
const DELIMITERS: [u8; 5] = *b"\t;|, ";

struct Row {
    line: u64,
    cells: Vec<String>,
}

pub fn read(text: &str) -> Result<Vec<Vec<f64>>, String> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let tables = DELIMITERS.map(|delimiter| rows_of(&text, delimiter));
    let numbers =
        |rows: &&Vec<Row>| rows.iter().flat_map(|it| &it.cells).filter_map(|it| number(it)).count();
    let rows_with_numbers = |rows: &&Vec<Row>| rows.iter().filter(|it| it.cells.len() > 1).count();
    // `max_by_key` takes the last of equals.
    let best = tables.iter().rev().max_by_key(|rows| (rows_with_numbers(rows), numbers(rows)));
    let rows = best.expect("there are delimiters");
    let rows = without_labels(rows);
    let width = rows.first().ok_or("it has no row of numbers")?.1.len();
    let are_all_decimal = rows.iter().flat_map(|it| it.1).all(|cell| cell.contains(['.', ',']));
    let read_row = |&(line, cells): &(u64, &[String])| {
        if cells.len() != width {
            return Err(format!(
                "line {line} has {} cells, and the first row {width}",
                cells.len()
            ));
        }
        let read_cell = |cell: &String| match number(cell) {
            Some(_) if may_have_thousands(cell) && !are_all_decimal => Err(format!(
                "`{cell}` on line {line} may have decimals or thousands; write counts as plain digits"
            )),
            Some(number) => Ok(number),
            None if cell.is_empty() => {
                Err(format!("line {line} has an empty cell; write 0 for none"))
            }
            None => Err(format!(
                "`{cell}` on line {line} is not a number; write counts as plain digits"
            )),
        };
        cells.iter().map(read_cell).collect()
    };
    rows.iter().map(read_row).collect()
}

/// The lines that have a number, without the empty cells at their ends.
fn rows_of(text: &str, delimiter: u8) -> Vec<Row> {
    let mut reader = csv::ReaderBuilder::new()
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .comment(Some(b'#'))
        .from_reader(text.as_bytes());
    let row = |record: csv::StringRecord| {
        // Spaces line the columns up, so a run of them is one delimiter.
        let cells =
            record.iter().map(str::trim).filter(|cell| delimiter != b' ' || !cell.is_empty());
        let mut cells: Vec<_> = cells.map(str::to_owned).collect();
        cells.truncate(cells.iter().rposition(|cell| !cell.is_empty())? + 1);
        let line = record.position()?.line();
        cells.iter().any(|cell| number(cell).is_some()).then_some(Row { line, cells })
    };
    reader.records().map_while(Result::ok).filter_map(row).collect()
}

/// Each row's line and cells, without a heading or columns that name the ranks. pandas names them by
/// their numbers, which can be told from counts only where the table is otherwise not square.
fn without_labels(rows: &[Row]) -> Vec<(u64, &[String])> {
    let is_numbering = |cells: &mut dyn Iterator<Item = &String>| {
        let numbers: Vec<_> = cells.map(|cell| number(cell)).collect();
        [0, 1]
            .iter()
            .any(|&first| (first..).zip(&numbers).all(|(rank, it)| *it == Some(f64::from(rank))))
    };
    let mut rows: Vec<_> = rows.iter().map(|row| (row.line, &row.cells[..])).collect();
    let has_corner = rows.len() > 1
        && number(&rows[0].1[0]).is_none()
        && rows[0].1.len() == rows.len()
        && is_numbering(&mut rows[0].1[1..].iter());
    if has_corner {
        return rows[1..].iter().map(|&(line, cells)| (line, &cells[1..])).collect();
    }
    while !rows.is_empty() && rows.iter().all(|row| number(&row.1[0]).is_none()) {
        rows.iter_mut().for_each(|row| row.1 = &row.1[1..]);
    }
    let width = rows.first().map_or(0, |row| row.1.len());
    if rows.len() == width + 1 && is_numbering(&mut rows[0].1.iter()) {
        rows.remove(0);
    } else if rows.len() + 1 == width && is_numbering(&mut rows.iter().map(|row| &row.1[0])) {
        rows.iter_mut().for_each(|row| row.1 = &row.1[1..]);
    }
    rows
}

/// With a decimal point or a decimal comma.
fn number(cell: &str) -> Option<f64> {
    cell.replacen(',', ".", 1).parse().ok().filter(|it: &f64| it.is_finite())
}

/// `1.000` is one in some countries and a thousand in others.
fn may_have_thousands(cell: &str) -> bool {
    cell.split_once(['.', ',']).is_some_and(|(_, rest)| rest.len() == 3)
}

//! NumPy's `.npy` files, with one row for each rank.

use crate::failure::{Failure, Outcome};
use crate::output;
use msccl_executor::DataType;
use npyz::{DType, NpyHeader, Order};
use std::path::Path;

pub struct Rows {
    pub dtype: DataType,
    pub rows: Vec<Vec<u8>>,
}

/// NumPy has no bf16 or fp8, so those are stored as their bits.
fn code(dtype: DataType) -> String {
    let letter = match dtype {
        DataType::F16 | DataType::F32 | DataType::F64 => 'f',
        DataType::I8 | DataType::I32 | DataType::I64 => 'i',
        _ => 'u',
    };
    format!("{letter}{}", dtype.size())
}

/// `dtype`, if given, must be the file's, or one that NumPy lacks and whose bits the file holds.
pub fn read(path: &Path, dtype: Option<DataType>) -> Outcome<Rows> {
    output::protect(path);
    parse(path, dtype)
        .map_err(|problem| Failure::Usage(format!("cannot read `{}`: {problem}", path.display())))
}

fn parse(path: &Path, wanted: Option<DataType>) -> Result<Rows, String> {
    let file = std::fs::read(path).map_err(|error| error.to_string())?;
    let mut data = &file[..];
    let header = NpyHeader::from_reader(&mut data)
        .map_err(|error| format!("it is no .npy file: {error}"))?;
    let DType::Plain(stored) = header.dtype() else {
        return Err("it holds records, not numbers".into());
    };
    let stored = stored.to_string();
    let (order, kind) = stored.split_at(1);
    let bits_only = |dtype: DataType| dtype.is_float() && code(dtype).starts_with('u');
    let dtype = match wanted {
        Some(dtype) if code(dtype) == kind.replace('V', "u") => dtype,
        Some(dtype) => return Err(format!("it holds `{stored}`, which is not {dtype}")),
        None => (DataType::ALL.iter().copied().find(|&it| code(it) == kind && !bits_only(it)))
            .ok_or_else(|| {
                format!(
                    "`{stored}` is none of our types; for the bits of bf16 or fp8, give --dtype"
                )
            })?,
    };
    let &[rows, columns] = header.shape() else {
        return Err(format!(
            "its shape is {:?}; it needs two axes, with one row for each rank",
            header.shape()
        ));
    };
    let (rows, columns, size) = (rows as usize, columns as usize, dtype.size());
    if rows > msccl_compiler::limits::RANKS
        || rows.checked_mul(columns).and_then(|it| it.checked_mul(size)) != Some(data.len())
    {
        return Err(format!(
            "its {} bytes of data are not {rows} ranks' rows of {columns} {dtype}",
            data.len()
        ));
    }
    let row = |row: usize| {
        let mut bytes = Vec::with_capacity(columns * size);
        for column in 0..columns {
            let index = if header.order() == Order::C {
                row * columns + column
            } else {
                column * rows + row
            };
            bytes.extend(&data[index * size..][..size]);
            if order == ">" {
                bytes[column * size..].reverse();
            }
        }
        bytes
    };
    Ok(Rows { dtype, rows: (0..rows).map(row).collect() })
}

/// A rank without output gets a row of zeros.
pub fn write(path: &Path, Rows { dtype, rows }: &Rows) -> Outcome {
    let row_bytes = rows.iter().map(Vec::len).max().unwrap_or(0);
    let (code, shape) = (code(*dtype), (rows.len(), row_bytes / dtype.size()));
    // With the ten bytes before it and its line end, the header is two times 64 bytes.
    let header = format!(
        "{:117}\n",
        format!("{{'descr': '<{code}', 'fortran_order': False, 'shape': {shape:?}, }}")
    );
    output::to_file(path, |out| {
        out.write_all(
            &[&b"\x93NUMPY\x01\x00"[..], &(header.len() as u16).to_le_bytes(), header.as_bytes()]
                .concat(),
        )?;
        rows.iter().try_for_each(|row| {
            out.write_all(row).and_then(|()| out.write_all(&vec![0; row_bytes - row.len()]))
        })
    })
}

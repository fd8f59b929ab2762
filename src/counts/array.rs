//! Counts in NumPy's `.npy` and `.npz` files, of any type of integer or float.

use msccl_compiler::limits;
use npyz::{DType, NpyFile, Order, TypeChar};
use std::io;

pub const NPY_MAGIC: &[u8] = b"\x93NUMPY";
/// An `.npz` file is a zip archive of `.npy` files.
pub const NPZ_MAGIC: &[u8] = b"PK";
/// Of an archive with several arrays, this one is taken.
const PREFERRED: &str = "counts.npy";

pub fn read_npz(bytes: &[u8]) -> Result<Vec<Vec<f64>>, String> {
    let damaged = |error: zip::result::ZipError| format!("it is no .npz file: {error}");
    let mut archive = zip::ZipArchive::new(io::Cursor::new(bytes)).map_err(damaged)?;
    let arrays: Vec<_> = archive.file_names().filter(|it| it.ends_with(".npy")).collect();
    let name = match arrays[..] {
        [] => return Err("it is an archive without an array; save a spreadsheet as CSV".into()),
        [only] => only.to_owned(),
        _ if arrays.contains(&PREFERRED) => PREFERRED.to_owned(),
        _ => {
            let names = arrays.join(", ").replace(".npy", "");
            return Err(format!("it has the arrays {names}; save one alone, or name it `counts`"));
        }
    };
    let array = super::read_within_limit(archive.by_name(&name).map_err(damaged)?);
    read_npy(&array.map_err(|error| format!("{name}: {error}"))?)
}

pub fn read_npy(bytes: &[u8]) -> Result<Vec<Vec<f64>>, String> {
    let file = NpyFile::new(bytes).map_err(|error| format!("it is no .npy file: {error}"))?;
    let (shape, order) = (file.shape().to_vec(), file.order());
    let is_rank_count = |length: &u64| *length <= limits::RANKS as u64;
    let (rows, columns) = match shape[..] {
        [rows, columns] if shape.iter().all(is_rank_count) => (rows as usize, columns as usize),
        _ => {
            return Err(format!(
                "its shape is {shape:?}, and needs a row and a column for each rank"
            ));
        }
    };
    let numbers = numbers_of(file)?;
    let index =
        |row, column| if order == Order::C { row * columns + column } else { column * rows + row };
    Ok((0..rows)
        .map(|row| (0..columns).map(|column| numbers[index(row, column)]).collect())
        .collect())
}

fn numbers_of(file: NpyFile<&[u8]>) -> Result<Vec<f64>, String> {
    fn read<T: npyz::Deserialize>(
        file: NpyFile<&[u8]>,
        widen: fn(T) -> f64,
    ) -> Result<Vec<f64>, String> {
        let numbers = file.into_vec().map_err(|error| format!("its data is cut short: {error}"))?;
        Ok(numbers.into_iter().map(widen).collect())
    }
    let DType::Plain(stored) = file.dtype() else {
        return Err("it holds records, not numbers".into());
    };
    match (stored.type_char(), stored.size_field()) {
        (TypeChar::Int, 1) => read::<i8>(file, f64::from),
        (TypeChar::Int, 2) => read::<i16>(file, f64::from),
        (TypeChar::Int, 4) => read::<i32>(file, f64::from),
        (TypeChar::Int, 8) => read::<i64>(file, |it| it as f64),
        (TypeChar::Uint, 1) => read::<u8>(file, f64::from),
        (TypeChar::Uint, 2) => read::<u16>(file, f64::from),
        (TypeChar::Uint, 4) => read::<u32>(file, f64::from),
        (TypeChar::Uint, 8) => read::<u64>(file, |it| it as f64),
        (TypeChar::Float, 4) => read::<f32>(file, f64::from),
        (TypeChar::Float, 8) => read::<f64>(file, f64::from),
        _ => Err(format!("it is of `{stored}`; save it as integers, float32 or float64")),
    }
}

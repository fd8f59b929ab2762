//! Counts, in the forms that NumPy, pandas and spreadsheets save them in.

use crate::assert_refused;
use msccl::{DataType, Traffic};
use std::io::{Cursor, Write};
use zip::CompressionMethod;

const COUNTS: [[usize; 3]; 3] = [[0, 1, 2], [1200, 0, 0], [7, 8, 9]];

fn read(name: &str, bytes: impl AsRef<[u8]>) -> msccl::Result<Vec<Vec<usize>>> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(name);
    std::fs::write(&path, bytes).unwrap();
    let traffic = Traffic::find(path.to_str().unwrap())?;
    Ok(traffic.counts(traffic.ranks().unwrap(), DataType::F32, (None, 0))?.0)
}

fn npy<const N: usize>(descr: &str, by_column: bool, encode: impl Fn(usize) -> [u8; N]) -> Vec<u8> {
    let order = if by_column { "True" } else { "False" };
    let header = format!("{{'descr': '{descr}', 'fortran_order': {order}, 'shape': (3, 3), }}\n");
    let count = |at: usize| if by_column { COUNTS[at % 3][at / 3] } else { COUNTS[at / 3][at % 3] };
    let data: Vec<_> = (0..9).flat_map(|at| encode(count(at))).collect();
    [&b"\x93NUMPY\x01\x00"[..], &(header.len() as u16).to_le_bytes(), header.as_bytes(), &data]
        .concat()
}

fn int16() -> Vec<u8> {
    npy("<i2", false, |it| (it as i16).to_le_bytes())
}

fn npz(names: &[&str], method: CompressionMethod) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    let options = zip::write::SimpleFileOptions::default().compression_method(method);
    for name in names {
        archive.start_file(name, options).unwrap();
        archive.write_all(&if *name == "other.npy" { Vec::new() } else { int16() }).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

#[test]
fn arrays_of_any_integer_or_whole_float_are_read() {
    for (index, bytes) in [
        int16(),
        npy(">u2", true, |it| (it as u16).to_be_bytes()),
        npy("<f4", false, |it| (it as f32).to_le_bytes()),
        npy(">f8", true, |it| (it as f64).to_be_bytes()),
        npz(&["arr_0.npy"], CompressionMethod::Stored),
        npz(&["other.npy", "counts.npy"], CompressionMethod::Deflated),
    ]
    .into_iter()
    .enumerate()
    {
        assert_eq!(read("counts.dat", bytes).unwrap(), COUNTS, "case {index}");
    }
}

#[test]
fn tables_of_text_are_read_with_or_without_labels() {
    for text in [
        "0,1,2\n1200,0,0\n7,8,9",
        "\u{feff}0;1;2\r\n1200;0;0\r\n\r\n7;8;9\r\n;;\r\n",
        "0\t1\t2\r1200\t0\t0\r7\t8\t9\r",
        "# sent by row\n   0 1 2\n1200 0 0\n   7 8 9\n",
        "0.0e+00 1.0e+00 2.0e+00\n1.2e+03 0.0e+00 0.0e+00\n7.0e+00 8.0e+00 9.0e+00\n",
        "0.000, 1.000, 2.000\n1200.000, 0.000, 0.000\n7.000, 8.000, 9.000\n",
        "0,0;1,0;2,0\n1200,0;0,0;0,0\n7,0;8,0;9,0\n",
        "\"0\",\"1\",\"2\",\n\"1200\",\"0\",\"0\",\n\"7\",\"8\",\"9\",\n",
        ",0,1,2\n0,0,1,2\n1,1200,0,0\n2,7,8,9\n",
        "0,1,2\n0,1,2\n1200,0,0\n7,8,9\n",
        "Tokens in step 40\n\nfrom,to 0,to 1,to 2\ngpu0,0,1,2\ngpu1,1200,0,0\ngpu2,7,8,9\n",
        "a,b,,c,note\n0,1,,2,ok\n1200,0,,0,late\n7,8,,9,ok\n",
        "rank,a,b,c\n0,0,1,2\n1,1200,0,0\n2,7,8,9\n",
    ] {
        assert_eq!(read("counts.csv", text).unwrap(), COUNTS, "{text}");
    }
    let utf16 = "\u{feff}0\t1\t2\n1200\t0\t0\n7\t8\t9".encode_utf16().flat_map(u16::to_le_bytes);
    assert_eq!(read("counts.txt", utf16.collect::<Vec<_>>()).unwrap(), COUNTS);
}

#[test]
fn what_might_be_misread_is_refused_with_its_place() {
    for (text, cause) in [
        ("1;2\n1.000;4", "`1.000` on line 2 may have decimals or thousands"),
        ("1,2\n\"1,200\",4", "`1,200` on line 2 may have decimals or thousands"),
        ("1,2\n3.5,4", "row 1, column 0 is 3.5"),
        ("1,2\n3,NaN", "`NaN` on line 2 is not a number"),
        ("1,2,3\n4,,6\n7,8,9", "line 2 has an empty cell"),
        ("1,2\n3", "line 2 has 1 cells"),
        ("5,6\n7,8\n9,9", "it is 3 by 2"),
        ("n/a,1,2\n5,0,0\n7,8,9", "`n/a` on line 1 is not a number"),
        ("1,2\n#DIV/0!,4", "`#DIV/0!` on line 2 is not a number"),
        ("from,a,b\na,0,1\nb,2,3\ntotal,2,4", "it is 3 by 2"),
        ("from,b,a\na,0,1\nb,2,3", "name the ranks in different orders"),
        (",0,1\n,5,6\n,7,8", "it is 3 by 2"),
        ("a,b\n", "no row of numbers"),
    ] {
        assert_refused(read("counts.csv", text), cause);
    }
    let two = npz(&["sent.npy", "received.npy"], CompressionMethod::Stored);
    assert_refused(read("counts.npz", &two), "the arrays sent, received; save one alone");
    assert_refused(read("counts.npz", &two[..40]), "it is no .npz file");
    assert_refused(read("counts.npy", &int16()[..int16().len() - 1]), "cut short");
    assert_refused(read("counts.npy", npy("<c8", false, |_| [0; 8])), "it is of `<c8`");
}

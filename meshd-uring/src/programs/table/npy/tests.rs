use super::*;

fn npy(element: &str, fortran: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': {element}, 'fortran_order': {fortran}, 'shape': {shape}}}\n");
    let length = u16::try_from(header.len()).unwrap().to_le_bytes();
    [MAGIC, &[1, 0], &length, header.as_bytes(), data].concat()
}

fn parse(bytes: &[u8]) -> Result<Table> {
    let (prefix, rest) = bytes.split_at(bytes.len().min(PREFIX_BYTES));
    read(prefix, rest, None)
}

#[track_caller]
fn refuses(bytes: &[u8], cause: &str) {
    let message = format!("{:#}", parse(bytes).unwrap_err());
    assert!(message.contains(cause) && !message.contains('\n'), "{message}");
}

#[test]
fn every_numeric_type_reads_in_both_byte_orders() {
    let cases: [(&str, &[u8], f64); 12] = [
        ("b1", &[1], 1.0),
        ("i1", &(-2i8).to_le_bytes(), -2.0),
        ("i2", &(-2i16).to_le_bytes(), -2.0),
        ("i4", &(-2i32).to_le_bytes(), -2.0),
        ("i8", &(-2i64).to_le_bytes(), -2.0),
        ("u1", &[254], 254.0),
        ("u2", &65534u16.to_le_bytes(), 65534.0),
        ("u4", &(1u32 << 31).to_le_bytes(), 2f64.powi(31)),
        ("u8", &(1u64 << 63).to_le_bytes(), 2f64.powi(63)),
        ("f2", &[0x00, 0x3e], 1.5),
        ("f4", &1.5f32.to_le_bytes(), 1.5),
        ("f8", &0.1f64.to_le_bytes(), 0.1),
    ];
    for (element, little, value) in cases {
        let big: Vec<u8> = little.iter().rev().copied().collect();
        for (order, data) in [('<', little), ('>', &big)] {
            let bytes = npy(&format!("'{order}{element}'"), "False", "(2,)", &data.repeat(2));
            let expected = Table { rows: 2, columns: 1, values: vec![value; 2] };
            assert_eq!(parse(&bytes).unwrap(), expected, "{order}{element}");
        }
    }
}

#[test]
fn fortran_order_is_turned_into_rows() {
    let table = parse(&npy("'|u1'", "True", "(2, 3)", &[1, 4, 2, 5, 3, 6])).unwrap();
    assert_eq!(table, Table { rows: 2, columns: 3, values: vec![1.0, 2.0, 3.0, 4.0, 5.0, 6.0] });
}

#[test]
fn nan_is_named_by_row_and_column() {
    let data = [0.0, f32::NAN, 0.0, 0.0].map(f32::to_le_bytes).concat();
    refuses(&npy("'<f4'", "False", "(2, 2)", &data), "row 1, column 2");
    refuses(&npy("'<f4'", "True", "(2, 2)", &data), "row 2, column 1");
}

#[test]
fn what_is_not_a_table_of_numbers_is_refused() {
    for element in ["'<c16'", "'<U3'", "'|O'", "'<M8[s]'", "'<f16'"] {
        refuses(&npy(element, "False", "(1,)", &[0; 16]), "astype(float)");
    }
    refuses(&npy("[('x', '<f8')]", "False", "(1,)", &[0; 8]), "named fields");
    refuses(&npy("'|u1'", "False", "(1, 1, 1)", &[0]), "3 dimensions");
    refuses(&npy("'|u1'", "False", "(0, 4)", &[]), "empty");
    refuses(&npy("'|u1'", "False", "(1,)", &[0, 0]), "more data follows");
}

#[test]
fn a_header_is_not_believed() {
    refuses(&npy("'|u1'", "False", "(1000000000,)", &[0; 3]), "ends after 3 of 1000000000");
    refuses(&npy("'|u1'", "False", "(1073741825,)", &[]), "over the limit");
    refuses(&npy("'|u1'", "False", "(4294967296, 4294967296)", &[]), "over the limit");
    refuses(b"\x93NUMPY\x02\x00\xff\xff\xff\xff", "damaged");
}

#[test]
fn a_file_cut_anywhere_is_refused() {
    let bytes = npy("'<i2'", "False", "(2, 2)", &[0; 8]);
    assert!((0..bytes.len()).all(|length| parse(&bytes[..length]).is_err()));
}

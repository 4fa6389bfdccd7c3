use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

fn sample() -> Table {
    Table { rows: 2, columns: 2, values: vec![0.0, 1.0, 0.1, -1e300] }
}

const SAMPLE_CSV: &str = "0.0,1.0\n0.1,-1e300\n";

fn tables() -> impl Strategy<Value = Table> {
    let value = prop_oneof![any::<f64>(), (0..3).prop_map(f64::from)];
    (1..5usize, 1..5usize).prop_flat_map(move |(rows, columns)| {
        let values = prop::collection::vec(value.clone(), rows * columns);
        values.prop_map(move |values| Table { rows, columns, values })
    })
}

proptest! {
    #![proptest_config(Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::with_cases(64)
    })]

    #[test]
    fn what_is_written_reads_back(table in tables()) {
        let directory = tempfile::tempdir().unwrap();
        for name in ["table.csv", "table.npy"] {
            let path = directory.path().join(name);
            table.write(&path).unwrap();
            prop_assert_eq!(&Table::read(&path, None).unwrap(), &table);
        }
    }

    #[test]
    fn any_text_gives_a_whole_table_or_one_line(text in "[012,;\t \n\r\"#.ex-]{0,24}") {
        match text::parse(&text, None) {
            Ok(table) => prop_assert_eq!(table.values.len(), (table.rows * table.columns).max(1)),
            Err(error) => prop_assert!(!error.to_string().contains(char::is_control)),
        }
    }
}

#[test]
fn the_digits_read() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/data/digits.csv");
    let table = Table::read(&path, None).unwrap();
    assert_eq!((table.rows, table.columns), (1797, 64));
    assert_eq!(table.values[..5], [0.0, 0.0, 5.0, 13.0, 9.0]);
}

#[test]
fn a_byte_order_mark_picks_the_encoding() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let text = format!("\u{feff}{SAMPLE_CSV}");
    let little = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let big = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
    for bytes in [text.into_bytes(), little, big] {
        fs::write(&file, bytes).unwrap();
        assert_eq!(Table::read(file.path(), None).unwrap(), sample());
    }
}

#[test]
fn oversized_text_is_refused_unread() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(MAX_TEXT_BYTES + 1).unwrap();
    let message = format!("{:#}", Table::read(file.path(), None).unwrap_err());
    assert!(message.contains("over 4 GiB") && message.contains(file.path().to_str().unwrap()));
}

#[test]
fn a_failed_write_leaves_the_old_file_and_nothing_else() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("out.csv");
    fs::write(&path, "old").unwrap();
    let result = Destination::of(&path).unwrap().write(|out| {
        out.write_all(b"half")?;
        anyhow::bail!("disk full")
    });
    assert!(result.is_err());
    assert_eq!(fs::read_to_string(&path).unwrap(), "old");
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 1);
}

#[test]
fn a_replaced_file_keeps_its_link_and_mode() {
    let directory = tempfile::tempdir().unwrap();
    let (target, link) = (directory.path().join("target"), directory.path().join("link"));
    fs::write(&target, "old").unwrap();
    fs::set_permissions(&target, fs::Permissions::from_mode(0o640)).unwrap();
    symlink(&target, &link).unwrap();
    sample().write(&link).unwrap();
    assert_eq!(fs::read_to_string(&target).unwrap(), SAMPLE_CSV);
    assert_eq!(fs::metadata(&target).unwrap().permissions().mode() & 0o777, 0o640);
}

#[test]
fn a_pipe_is_written_in_place() {
    use std::os::fd::AsRawFd;
    let (reader, writer) = std::io::pipe().unwrap();
    sample().write(Path::new(&format!("/dev/fd/{}", writer.as_raw_fd()))).unwrap();
    drop(writer);
    assert_eq!(std::io::read_to_string(reader).unwrap(), SAMPLE_CSV);
}

#[test]
fn a_hopeless_output_is_refused_early() {
    let directory = tempfile::tempdir().unwrap();
    let check = |name| check_output(&directory.path().join(name)).map_err(|e| format!("{e:#}"));
    assert!(check("missing/out.csv").unwrap_err().contains("there is no directory"));
    assert!(check("missing/").unwrap_err().contains("names a directory"));
    assert!(check(".").unwrap_err().contains("is a directory"));
    assert_eq!(check("out.csv"), Ok(()));
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);
}

#[test]
fn columns_are_chosen_by_number_or_name_and_a_shifted_row_is_refused() {
    let read = |text: &str, columns: &str| {
        let table = text::parse(text, Some(&columns.parse()?))?;
        anyhow::Ok((table.columns, table.values))
    };
    let iris =
        "Some irises\n,length,width,kind\n0,5.1,3.5,Iris setosa\n1,7.0,3.2,\n2,6,3,\"a, b\"\n";
    for columns in ["2-3", "length, width", "2,width"] {
        assert_eq!(
            read(iris, columns).unwrap(),
            (2, vec![5.1, 3.5, 7.0, 3.2, 6.0, 3.0]),
            "{columns}"
        );
    }
    assert_eq!(read(iris, "3,1").unwrap().1, [3.5, 0.0, 3.2, 1.0, 3.0, 2.0]);
    assert_eq!(read("a;1,5;2\nb;3;4\n", "2-").unwrap(), (2, vec![1.5, 2.0, 3.0, 4.0]));
    assert_eq!(read("a,b,c\n1,2,3,\n4,5,6,\n", "c").unwrap(), (1, vec![3.0, 6.0]));
    for (text, columns, cause) in [
        (iris, "3-4", "line 3, column 4"),
        (iris, "5", "it has 4 columns"),
        (iris, "depth", "no column is called"),
        (iris, "0", "from 1"),
        ("a,1,2\nb,c,3,4\nd,5,6\n", "2-3", "line 2 has 4 cells"),
        ("b,c,3,4\na,1,2\nd,5,6\n", "2-3", "line 1"),
        ("id,2023,2024\n1,1,2\n2,3,4\n", "2-", "start a header or title with #"),
        ("0,1,2,label\n5,5,5,a\n7,7,7,b\n", "1-3", "column numbers or data"),
        ("a,b,c\n1,low,3\n4,high,6\n7,8,9\n", "b", "line 2, column 2"),
        ("a,b\np,\nq,5\n", "b", "line 2, column 2"),
        ("a,b,c\n5,6,1.2\n7,8,3\n", "1.2", "no column is called"),
        ("a,b\nr,1,2\ns,3,4\n", "b", "names 2 columns but the rows have 3"),
        ("0,1,2\na,1,2\n", "2-3", "column numbers or data"),
    ] {
        let message = read(text, columns).expect_err(text).to_string();
        assert!(message.contains(cause), "{message}");
    }
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("t.npy");
    Table { rows: 2, columns: 3, values: vec![1.0, f64::NAN, 3.0, 4.0, 5.0, 6.0] }
        .write(&path)
        .unwrap();
    assert_eq!(
        Table::read(&path, Some(&"3,1".parse().unwrap())).unwrap().values,
        [3.0, 1.0, 6.0, 4.0]
    );
}

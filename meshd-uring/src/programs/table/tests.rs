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
            prop_assert_eq!(&Table::read(&path).unwrap(), &table);
        }
    }

    #[test]
    fn any_text_gives_a_whole_table_or_one_line(text in "[012,;\t \n\r\"#.ex-]{0,24}") {
        match text::parse(&text) {
            Ok(table) => prop_assert_eq!(table.values.len(), (table.rows * table.columns).max(1)),
            Err(error) => prop_assert!(!error.to_string().contains(char::is_control)),
        }
    }
}

#[test]
fn the_digits_read() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/data/digits.csv");
    let table = Table::read(&path).unwrap();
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
        assert_eq!(Table::read(file.path()).unwrap(), sample());
    }
}

#[test]
fn oversized_text_is_refused_unread() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(MAX_TEXT_BYTES + 1).unwrap();
    let message = format!("{:#}", Table::read(file.path()).unwrap_err());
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

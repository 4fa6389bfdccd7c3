use super::*;

#[track_caller]
fn reads(text: &str, columns: usize, values: &[f64]) {
    let expected = Table { rows: values.len() / columns, columns, values: values.to_vec() };
    assert_eq!(parse(text, None).map_err(|error| error.to_string()), Ok(expected), "{text:?}");
}

#[track_caller]
fn refuses(text: &str, cause: &str) {
    let message = parse(text, None).expect_err(text).to_string();
    assert!(message.contains(cause) && !message.contains('\n'), "{text:?}: {message}");
}

#[test]
fn a_table_reads_the_same_however_it_was_saved() {
    for text in [
        "1.5,-2,3\n4,5,6.25\n",
        "1.5,-2,3\r\n\r\n  \r\n4,5,6.25",
        "1.5,-2,3\r4,5,6.25\r",
        "1.5;-2;3\n4;5;6.25\n",
        "a;b;c\n1,5;-2;3\n4;5;6,25\n",
        "a, m\tb\tc\n1,5\t-2\t3\n4\t5\t6,25\n",
        "1.5,\t-2,\t3\n4,\t5,\t6.25\n",
        "# a b c\n1.5e+00 -2.0e+00 3.0e+00\n4.0e+00 5.0e+00 6.25e+00\n",
        "Some spaced out numbers\n  1.5   -2  3\n    4    5  6.25  \n",
        "\"a\",\"b\nwrapped\",\"c\"\n\"1.5\", \"-2\",\"3\"\n\"4\",\"5\",\"6.25\"\n",
        "\"1,5\",-2,3\n4,5,\"6,25\"\n",
        "a,b,c,\n1.5,-2,3,\n,,,\n4,5,6.25,\n,,,\n",
        "Survey; spring 2024\n\n1.5,-2,3\n4,5,6.25\n",
        "Survey,,\nRows,2\n,,\na,b,c\n,m,kg\n1.5,-2,3\n4,5,6.25\n",
        "a,b,c\n-,m,kg\n1.5,-2,3\n4,5,6.25\n",
        "sep=;\na;b;c\n1.5;-2;3\n4;5;6.25\n",
        "# a,\"b\n1.5,\u{2212}2,+3 # first\n  # more\n4,5,6.25\n",
        "```csv\nx1,x10,item # \n1.5,-2,3\n4,5,6.25\n```\n",
        ",a,b,c\n7,1.5,-2,3\n2,4,5,6.25\n",
        "\ta\tb\tc\nmon\t1.5\t-2\t3\ntue\t4\t5\t6.25\n",
        ",0,1,2\n0,1.5,-2,3\n1,4,5,6.25\n",
        "0,1,2\n1.5,-2.0,3.0\n4.0,5.0,6.25\n",
    ] {
        reads(text, 3, &[1.5, -2.0, 3.0, 4.0, 5.0, 6.25]);
    }
}

#[test]
fn one_column_or_one_row_is_a_table() {
    reads("body mass\n1\n2.5\n", 1, &[1.0, 2.5]);
    reads("0\n1\n2\n", 1, &[0.0, 1.0, 2.0]);
    reads("0,1,2", 3, &[0.0, 1.0, 2.0]);
}

#[test]
fn a_bad_cell_is_named_by_its_place_in_the_file() {
    for cell in ["word", "NaN", "-inf", "1e999", "", "#DIV/0!", "1.2.3"] {
        refuses(&format!("a,b,c\r\n\r\n# note\r\n1,2,3\r\n4,{cell},6\r\n"), "line 5, column 2: ");
    }
    refuses("1,2,3\n4,5\n", "line 2, column 3: the row is 2 wide");
    refuses("1,2\n4,5,6\n", "line 2, column 3: the row is 3 wide");
    refuses("x,y,kind\n1,2,cat\n3,4,dog\n", "line 2, column 3: \"cat\"");
    refuses(&"1,2,cat\n".repeat(999), "line 1, column 3: \"cat\"");
}

#[test]
fn a_damaged_first_row_is_not_a_header() {
    for row in [
        "1,2x,3",
        "l,2,3",
        ",2,3",
        "NA,NA,NA",
        "-,-,-",
        "?,?,?",
        "nan,nan,nan",
        "1,x",
        "1;2;3",
        "a,b,3",
    ] {
        refuses(&format!("{row}\n4,5,6\n7,8,9\n"), "line 1, column ");
        refuses(&format!("a,b,c\n{row}\n4,5,6\n7,8,9\n"), "line 2, column ");
    }
    for cell in ["1.5x", "l.5", "about 2", "n/a", "\"\""] {
        refuses(&format!("{cell}\n2\n3\n"), "line 1, column 1");
    }
}

#[test]
fn no_row_vanishes_into_a_comment_or_a_quote() {
    refuses("1,2\n#N/A,4\n5,6\n", "line 2, column 1");
    refuses("1\n\"\"\n3\n", "line 2, column 1: an empty cell");
    refuses("1,2\n####,4\n5,6\n", "line 2, column 1");
    refuses("1\t2\t#N/A\n3\t4\t#N/A\n", "line 1, column 3");
    refuses("\"a,b\n1,2\n\"x\",y\n5,6\n", "line 1: a quote is left open");
}

#[test]
fn two_readings_get_a_message() {
    refuses("1,234\t5\n6\t7,500\n", "\"1,234\" may have a decimal comma or a thousands comma");
    refuses("1.234;5\n6;7,5\n", "line 2, column 2: \"7,5\" has a comma");
    refuses("mass\n1,5\n2,25\n", "line 1 names one column");
    refuses("x,y\n1,5,2,5\n", "line 1 names 2 columns but line 2 has 4");
    refuses("\"x\" \"y\"\n\"1\" 5 6\n", "line 1 names 2 columns but line 2 has 3");
    refuses(",y\n1.5,2\n", "may be data or a row label");
    refuses("0,1,2\n3,4,5\n", "line 1 counts from 0");
    refuses("0,1\n0.5,0.87\n", "line 1 counts from 0");
}

#[test]
fn the_remedies_for_a_counting_row_work() {
    reads("0.0,1,2\n3,4,5\n", 3, &[0.0, 1.0, 2.0, 3.0, 4.0, 5.0]);
    reads("#0,1,2\n3,4,5\n", 3, &[3.0, 4.0, 5.0]);
}

#[test]
fn column_numbers_beyond_every_value_are_a_header() {
    reads("0,1,2,3,4,5,6,7\n1,1,1,1,1,1,1,1\n", 8, &[1.0; 8]);
}

#[test]
fn a_file_without_numbers_says_so() {
    for text in ["", "\n\n", "a,b\n", "# nothing\n"] {
        refuses(text, "no rows of numbers");
    }
    refuses("PK\x03\x04\0\0", "neither text nor .npy");
}

//! Reading only the columns that `--columns` asks for. The others still show which rows are headings.

use anyhow::{Context, Result, bail, ensure};

use super::heading::MAX_HEADINGS;
use super::lines::Lines;
use super::number::{Notation, resembles_value, value};
use super::row::Row;
use crate::programs::table::{Columns, MAX_VALUES, Table};

/// The rows of data that show what is usual.
const SAMPLE: usize = 100;

pub(super) fn parse(lines: &Lines, columns: &Columns) -> Result<Table> {
    let (mut rows, mut row) = (lines.rows(), Row::default());
    let (mut headings, mut sample) = (Vec::new(), Vec::new());
    while sample.len() < SAMPLE && headings.len() <= MAX_HEADINGS && rows.read(&mut row)? {
        let is_heading = sample.is_empty() && !row.cells().any(|it| resembles_value(it.text));
        if is_heading { &mut headings } else { &mut sample }.push(row.clone());
    }
    let shape =
        Shape::of(&sample).context("it has no rows of numbers; check that it was saved whole")?;
    sample.iter().try_for_each(|row| shape.check(row))?;
    let places = find(columns, &headings, shape)?;
    check_headings(&headings, &places, shape)?;
    check_first_row(&sample, &places, headings.is_empty())?;

    let mut table = Table { columns: places.len(), ..<Table>::default() };
    let mut notation = Notation::default();
    let mut add = |row: &Row| {
        shape.check(row)?;
        ensure!(
            table.values.len() + table.columns <= MAX_VALUES,
            "it is over the limit of {MAX_VALUES} values; use fewer rows"
        );
        for &place in &places {
            table.values.push(notation.read(row.cell(place))?);
        }
        table.rows += 1;
        Ok(())
    };
    sample.iter().try_for_each(&mut add)?;
    while rows.read(&mut row)? {
        add(&row)?;
    }
    notation.check_commas(lines.delimiter)?;
    Ok(table)
}

/// Of most rows of data. The last column may have gaps, and a row may end in delimiters.
#[derive(Clone, Copy)]
struct Shape {
    cells: usize,
    width: usize,
}

impl Shape {
    fn of(sample: &[Row]) -> Option<Self> {
        let with = |cells: usize| sample.iter().filter(move |row| row.record.len() == cells);
        let cells = sample.iter().map(|row| row.record.len()).max_by_key(|&it| with(it).count())?;
        Some(Self { cells, width: with(cells).map(|row| row.width).max()? })
    }

    fn fits(self, row: &Row) -> bool {
        row.record.len() == self.cells || row.width == self.width
    }

    fn check(self, row: &Row) -> Result<()> {
        ensure!(
            self.fits(row),
            "line {} has {} cells, and most have {}; quote a cell that holds the delimiter, and start a title with #",
            row.line,
            row.width,
            self.width
        );
        Ok(())
    }
}

/// Their places from 0.
fn find(columns: &Columns, headings: &[Row], shape: Shape) -> Result<Vec<usize>> {
    let mut found = columns.find(shape.width, &[]);
    for header in headings.iter().filter(|row| shape.fits(row)) {
        let names: Vec<_> = header.cells().map(|cell| cell.text).collect();
        found = found.or_else(|_| columns.find(shape.width, &names));
    }
    match headings.last() {
        Some(last) if columns.has_names() && !headings.iter().any(|row| shape.fits(row)) => bail!(
            "line {} names {} columns but the rows have {}; name every column, or give --columns numbers",
            last.line,
            last.width,
            shape.width
        ),
        _ => found,
    }
}

/// Below the names, a row with no word in a chosen column may be data whose values are missing.
fn check_headings(headings: &[Row], places: &[usize], shape: Shape) -> Result<()> {
    let mut cells = headings
        .iter()
        .filter(|row| shape.fits(row))
        .skip(1)
        .flat_map(|row| places.iter().map(|&place| row.cell(place)));
    match cells.find(|cell| !cell.text.contains(char::is_alphabetic)) {
        Some(cell) => {
            bail!("{cell} is not a number; correct it, or start a header or title with #")
        }
        None => Ok(()),
    }
}

/// Its chosen cells may be numbers although it is a header.
fn check_first_row(sample: &[Row], places: &[usize], lacks_header: bool) -> Result<()> {
    let [first, rest @ ..] = sample else { return Ok(()) };
    let is_number = |row: &Row, place| value(row.cell(place).text).is_some();
    let is_name = |&place: &usize| {
        first.cell(place).text.contains(char::is_alphabetic)
            && !resembles_value(first.cell(place).text)
            && !rest.is_empty()
            && rest.iter().all(|row| is_number(row, place))
    };
    if let Some(place) = (0..first.width).find(is_name) {
        bail!(
            "{} is not a number; correct it, or start a header or title with #",
            first.cell(place)
        );
    }
    // pandas numbers its columns from 0, after any row labels.
    let skip = usize::from(first.cell(0).text.is_empty());
    let is_numbered = |place: usize| first.cell(place + skip).text == place.to_string();
    let counted = (0..).take_while(|&place| is_numbered(place)).count();
    ensure!(
        !lacks_header || counted < 2 || places.iter().any(|&place| place >= counted + skip),
        "line {} counts from 0, so it may be column numbers or data; \
         start it with # if it is a header, or write its 0 as 0.0 if it is data",
        first.line
    );
    Ok(())
}

//! Each output format, on awkward values and widths.

use std::sync::Arc;

use arrow::array::*;
use arrow::datatypes::{DataType, Field, Int32Type};
use arrow::ipc::reader::StreamReader;
use serde_json::json;

use super::*;
use crate::text;

const PIPE: Destination = Destination { terminal_columns: None, may_cut: false, is_first: true };

fn terminal(columns: usize, may_cut: bool) -> Destination {
    Destination { terminal_columns: Some(columns), may_cut, ..PIPE }
}

fn batch<const N: usize>(columns: [(&str, &dyn Array); N]) -> RecordBatch {
    let columns = columns.map(|(name, array)| (name, make_array(array.to_data()), true));
    RecordBatch::try_from_iter_with_nullable(columns).unwrap()
}

/// The output, and the remark on what was left out.
fn print(format: Format, to: Destination, batch: &RecordBatch) -> (String, Option<String>) {
    let mut encoder = format.encoder(&batch.schema(), false, to).unwrap();
    let mut out = Vec::new();
    encoder.batch(batch, &mut out).unwrap();
    encoder.finish(&mut out).unwrap();
    let mut printed = String::from_utf8(out).unwrap();
    for style in ["\x1b[0m", "\x1b[1m", "\x1b[2m"] {
        printed = printed.replace(style, "");
    }
    (printed, encoder.remark())
}

fn people() -> RecordBatch {
    batch([
        ("n", &Int32Array::from(vec![Some(-1), None, Some(300)])),
        ("name", &StringViewArray::from(vec![Some("=日,\"本\""), Some(""), None])),
    ])
}

#[test]
fn a_table_aligns_numbers_and_wide_characters() {
    let expected = "\
┌──────┬──────────┐
│    n │ name     │
├──────┼──────────┤
│   -1 │ =日,\"本\" │
│ NULL │          │
│  300 │ NULL     │
└──────┴──────────┘
";
    assert_eq!(print(Format::Table, PIPE, &people()).0, expected);
}

#[test]
fn a_table_streams_and_widens_for_later_rows() {
    let narrow = batch([("s", &StringArray::from(vec!["a"; 1000]))]);
    let mut encoder = Format::Table.encoder(&narrow.schema(), false, PIPE).unwrap();
    let mut out = Vec::new();
    encoder.batch(&narrow, &mut out).unwrap();
    assert!(out.ends_with("│ a │\n".as_bytes()));
    let wide = batch([("s", &StringArray::from(vec!["abc"]))]);
    encoder.batch(&wide, &mut out).unwrap();
    encoder.finish(&mut out).unwrap();
    assert!(out.ends_with("│ a │\n├─────┤\n│ abc │\n└─────┘\n".as_bytes()));
}

#[test]
fn a_table_fits_the_terminal_and_loses_text_only_at_the_prompt() {
    let wide = batch([
        ("id", &Int64Array::from(vec![123_456_789_012_345])),
        ("a", &StringArray::from(vec!["語".repeat(30)])),
        ("b", &StringArray::from(vec!["z".repeat(50)])),
    ]);
    for columns in 20..130 {
        let (cut, remark) = print(Format::Table, terminal(columns, true), &wide);
        assert!(cut.lines().all(|line| text::width(line) <= columns), "{cut}");
        assert!(cut.contains("123456789012345") && remark.is_some(), "{cut}");

        let (whole, remark) = print(Format::Table, terminal(columns, false), &wide);
        let kept = (whole.matches('語').count(), whole.matches('z').count());
        assert_eq!((kept, remark), ((30, 50), None));
        if whole.starts_with('┌') {
            assert!(whole.lines().all(|line| text::width(line) <= columns));
        }
    }
}

#[test]
fn no_format_sends_control_characters_to_a_terminal() {
    let hostile = "\x1b[2J\u{9b}\x07\x7f\u{202e}";
    let data = batch([(hostile, &StringArray::from(vec![hostile]))]);
    for &format in Format::value_variants().iter().filter(|f| **f != Format::Arrow) {
        let (printed, _) = print(format, terminal(200, true), &data);
        assert!(printed.contains("2J"));
        assert!(!printed.contains(['\x1b', '\u{9b}', '\x07', '\x7f', '\u{202e}']), "{format:?}");
    }
    assert_eq!(print(Format::Csv, PIPE, &data).0, format!("{hostile}\r\n{hostile}\r\n"));
}

#[test]
fn csv_tells_null_from_the_empty_string() {
    let expected = "n,name\r\n-1,\"=日,\"\"本\"\"\"\r\n,\"\"\r\n300,\r\n";
    assert_eq!(print(Format::Csv, PIPE, &people()).0, expected);
}

#[test]
fn excel_gets_formulas_as_text_and_numbers_as_numbers() {
    let data = batch([
        ("@n", &Float64Array::from(vec![-1.5, f64::NEG_INFINITY, 0.0])),
        ("s", &StringArray::from(vec!["-1", "=A1,B1", "a;=B1"])),
    ]);
    let expected = "\u{feff}'@n,s\r\n-1.5,'-1\r\n'-inf,\"'=A1,B1\"\r\n0.0,\"a;=B1\"\r\n";
    assert_eq!(print(Format::ExcelCsv, PIPE, &data).0, expected);
}

#[test]
fn markdown_keeps_data_from_becoming_markup() {
    let data = batch([("a_b", &StringArray::from(vec!["x|<b>\n_y_"]))]);
    let expected = "| a_b |\n| --- |\n| x\\|\\<b\\><br>\\_y_ |\n";
    assert_eq!(print(Format::Markdown, PIPE, &data).0, expected);
}

#[test]
fn json_is_valid_for_awkward_values() {
    let mut map = MapBuilder::new(None, Int32Builder::new(), Float64Builder::new());
    for key in [1, 2] {
        map.keys().append_value(key);
        map.values().append_value(f64::NEG_INFINITY);
        map.append(true).unwrap();
    }
    let lists = [Some(vec![Some(9)]), Some(vec![Some(1), None])];
    let lists = ListArray::from_iter_primitive::<Int32Type, _, _>(lists);
    let field = Arc::new(Field::new("x", DataType::Boolean, true));
    let flags: ArrayRef = Arc::new(BooleanArray::from(vec![false, true]));
    let words = Arc::new(StringArray::from(vec![Some("w"), None]));
    let runs = RunArray::try_new(&Int32Array::from(vec![2]), &Int32Array::from(vec![7])).unwrap();
    let mut union = UnionBuilder::new_dense();
    union.append::<Int32Type>("i", 4).unwrap();
    union.append::<Int32Type>("j", 5).unwrap();
    let zeros = Decimal128Array::from(vec![0, 0]).with_precision_and_scale(5, -2);
    let data = batch([
        ("a", &Float64Array::from(vec![0.0, f64::NAN])),
        ("a", &BinaryArray::from_vec(vec![b"", b"\x00\xff"])),
        ("a_1", &map.finish()),
        ("list", &lists),
        ("struct", &StructArray::from(vec![(field, flags)])),
        ("dictionary", &DictionaryArray::new(Int32Array::from(vec![0, 1]), words)),
        ("runs", &runs),
        ("union", &union.build().unwrap()),
        ("zero", &zeros.unwrap()),
        ("date", &Date32Array::from(vec![0, 1])),
        ("null", &NullArray::new(2)),
    ]);
    let (printed, _) = print(Format::Json, PIPE, &data.slice(1, 1));
    let expected = json!([{
        "a": "NaN", "a_2": "00ff", "a_1": {"2": "-Infinity"}, "list": [1, null],
        "struct": {"x": true}, "dictionary": null, "runs": 7, "union": 5, "zero": 0,
        "date": "1970-01-02", "null": null,
    }]);
    assert_eq!(serde_json::from_str::<serde_json::Value>(&printed).unwrap(), expected);
}

#[test]
fn an_arrow_stream_reads_only_once_it_is_finished() {
    let read = |bytes: &[u8]| StreamReader::try_new(bytes, None)?.collect::<Result<Vec<_>, _>>();
    let mut encoder = Format::Arrow.encoder(&people().schema(), false, PIPE).unwrap();
    let mut out = Vec::new();
    for _ in 0..2 {
        encoder.batch(&people(), &mut out).unwrap();
        assert!(read(&out).is_err());
    }
    encoder.finish(&mut out).unwrap();
    assert_eq!(read(&out).unwrap(), [people(), people()]);
}

//! What a user may say about how a CSV or JSON file is read. Whatever is not said is found from the file.

use std::collections::BTreeMap;

use arrow::datatypes::DataType;
use chrono::format::StrftimeItems;
use datafusion::common::{Result, plan_datafusion_err, plan_err};
use encoding_rs::Encoding;

use crate::kinds::TextFormat;
use crate::names::{fold, resolve_name, same};
use crate::units::{parse_character, parse_flag};

const OF_BOTH: [&str; 6] =
    ["types", "all_varchar", "sample_size", "encoding", "dateformat", "parallel"];
const OF_JSON: [&str; 1] = ["ignore_new_keys"];
const OF_CSV: [&str; 9] = [
    "delimiter",
    "header",
    "skip",
    "quote",
    "escape",
    "nullstr",
    "decimal_separator",
    "null_padding",
    "keep_empty_rows",
];

#[derive(Clone, Debug)]
pub struct TextOptions {
    pub(crate) format: TextFormat,
    /// By folded name, with the name as it was written.
    pub(super) types: BTreeMap<String, (String, DataType)>,
    /// If the table is to have only these columns. They also name those of a file without a header.
    pub(super) picked: Option<Vec<String>>,
    pub(super) is_all_text: bool,
    pub(super) sample_rows: Option<usize>,
    pub(super) encoding: &'static Encoding,
    pub(super) date_format: Option<String>,
    pub(super) may_cut: bool,
    pub(super) ignores_new_keys: bool,
    pub(super) delimiter: Option<u8>,
    pub(super) has_header: Option<bool>,
    pub(super) skipped_lines: Option<u64>,
    pub(super) quote: Option<u8>,
    pub(super) escape: Option<u8>,
    pub(super) null_text: Option<String>,
    pub(super) has_decimal_comma: Option<bool>,
    pub(super) pads_short_rows: bool,
    pub(super) keeps_empty_rows: bool,
}

impl TextOptions {
    pub fn new(format: TextFormat) -> Self {
        Self {
            format,
            types: BTreeMap::new(),
            picked: None,
            is_all_text: false,
            sample_rows: None,
            encoding: encoding_rs::UTF_8,
            date_format: None,
            may_cut: true,
            ignores_new_keys: false,
            delimiter: None,
            has_header: None,
            skipped_lines: None,
            quote: Some(b'"'),
            escape: None,
            null_text: None,
            has_decimal_comma: None,
            pads_short_rows: false,
            keeps_empty_rows: false,
        }
    }

    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let own = if self.format == TextFormat::Csv { &OF_CSV[..] } else { &OF_JSON[..] };
        // DuckDB's and DataFusion's spellings.
        let name = match fold(name).as_str() {
            "delim" | "sep" => "delimiter",
            "has_header" => "header",
            _ => name,
        };
        let name = resolve_name("option", name, &[&OF_BOTH, own].concat())?;
        let flag = || parse_flag(name, value);
        let character = || parse_character(name, value);
        let count = || {
            let wrong = |_| plan_datafusion_err!("the option {name} takes a count, not '{value}'");
            value.parse::<usize>().map_err(wrong)
        };
        match name {
            "all_varchar" => self.is_all_text = flag()?,
            "sample_size" if value == "-1" => self.sample_rows = Some(usize::MAX),
            "sample_size" => self.sample_rows = Some(count()?.max(1)),
            "encoding" => self.encoding = encoding(value)?,
            "dateformat" if StrftimeItems::new(value).parse().is_err() || !value.contains('%') => {
                return plan_err!("'{value}' is not a format of dates, such as '%d/%m/%Y'");
            }
            "dateformat" => self.date_format = Some(value.to_owned()),
            "parallel" => self.may_cut = flag()?,
            "ignore_new_keys" => self.ignores_new_keys = flag()?,
            "delimiter" => self.delimiter = Some(character()?),
            "header" => self.has_header = Some(flag()?),
            "skip" => self.skipped_lines = Some(count()? as u64),
            "quote" if value.is_empty() => self.quote = None,
            "quote" => self.quote = Some(character()?),
            "escape" => self.escape = Some(character()?),
            "nullstr" => self.null_text = Some(value.to_owned()),
            "decimal_separator" if ![".", ","].contains(&value) => {
                return plan_err!("the option {name} takes '.' or ',', not '{value}'");
            }
            "decimal_separator" => self.has_decimal_comma = Some(value == ","),
            "null_padding" => self.pads_short_rows = flag()?,
            "keep_empty_rows" => self.keeps_empty_rows = flag()?,
            _ => return plan_err!("the option {name} takes a list such as {{'zip': 'VARCHAR'}}"),
        }
        Ok(())
    }

    pub fn declare(&mut self, column: &str, data_type: DataType) {
        self.types.insert(fold(column), (column.to_owned(), data_type));
    }

    /// Says that no other columns are wanted, so that nothing about those is an error.
    pub fn pick(&mut self, columns: Vec<String>) {
        self.picked = Some(columns);
        self.ignores_new_keys = true;
    }

    pub(super) fn declared(&self, column: &str) -> Option<&DataType> {
        self.types.get(&fold(column)).map(|(_, data_type)| data_type)
    }

    pub(super) fn wants(&self, column: &str) -> bool {
        self.picked.as_ref().is_none_or(|picked| picked.iter().any(|name| same(name, column)))
    }
}

fn encoding(label: &str) -> Result<&'static Encoding> {
    let known = Encoding::for_label_no_replacement(label.replace("latin-", "latin").as_bytes());
    known.ok_or_else(|| {
        plan_datafusion_err!(
            "the encoding '{label}' is not known; some that are: utf-8, utf-16le, windows-1252, shift_jis"
        )
    })
}

//! `CREATE EXCHANGE`, from its name up to `AS`.
//!
//! It yields an [`ExchangeSpec`] with every option checked and every default filled in. The keys stay
//! names until the exchange has a schema, which for uploads is much later.

use std::time::Duration;

use datafusion::common::Result;
use datafusion::sql::sqlparser::ast::{ColumnOption, Ident};
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::{Location, Token};
use flightx_exchange::MAX_LANES;
use flightx_tables::names::{resolve_name, same};
use flightx_tables::units::{parse_duration, parse_size};

use super::limits;
use super::tokens::{eat, expect, invalid};

/// The names of the buffers inside queries begin with this, and no named exchange's does.
pub const INTERNAL_PREFIX: char = '@';
const MAX_NAME_BYTES: usize = 255;
const MAX_COLUMNS: usize = 10_000;
const MAX_PRODUCERS: usize = 4096;
const OPTIONS: [&str; 7] =
    ["buffer_size", "retain", "stall_timeout", "idle_timeout", "producers", "commit", "serve_from"];
const USUAL_BUFFER_BYTES: usize = 32 << 20;
const BYTES_PER_PARTITION: usize = 64 << 10;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExchangeSpec {
    pub name: String,
    /// The declared columns: each name, and its type as it was written. There may be none.
    pub columns: Vec<(String, String)>,
    pub partitioning: Partitioning,
    pub partitions: usize,
    /// `None` leaves it to [`Self::buffer_bytes`].
    pub buffer_size: Option<usize>,
    pub retain: bool,
    pub stall_timeout: Duration,
    pub idle_timeout: Duration,
    pub producers: usize,
    pub commit: bool,
    /// `None` leaves it to the session's setting.
    pub is_on_workers: Option<bool>,
}

/// Which partition a row goes to. Keys and expressions are as they were written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Partitioning {
    Single,
    Hash(Vec<String>),
    Expression(String),
    Range(Vec<String>),
    Evenly,
    Shuffle {
        seed: Option<u64>,
    },
    Broadcast,
    /// One partition, whose readers take turns.
    Shared,
}

impl Partitioning {
    /// How listings show it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Single => "SINGLE",
            Self::Hash(_) => "HASH",
            Self::Expression(_) => "EXPRESSION",
            Self::Range(_) => "RANGE",
            Self::Evenly => "EVENLY",
            Self::Shuffle { .. } => "SHUFFLE",
            Self::Broadcast => "BROADCAST",
            Self::Shared => "SHARED",
        }
    }

    pub fn keys(&self) -> &[String] {
        match self {
            Self::Hash(keys) | Self::Range(keys) => keys,
            Self::Expression(text) => std::slice::from_ref(text),
            _ => &[],
        }
    }
}

/// `sql` is the text that `parser` reads.
pub(super) fn parse(parser: &mut Parser<'_>, sql: &str) -> Result<ExchangeSpec> {
    let name = parser.parse_identifier()?.value;
    let mut spec = ExchangeSpec {
        name,
        columns: columns(parser)?,
        partitioning: Partitioning::Single,
        partitions: 1,
        buffer_size: None,
        retain: false,
        stall_timeout: Duration::from_secs(2),
        idle_timeout: Duration::from_secs(3600),
        producers: 1,
        commit: false,
        is_on_workers: None,
    };
    if eat(parser, "PARTITION") {
        spec.partitioning = partitioning(parser, sql)?;
        expect(parser, "INTO")?;
        spec.partitions = partitions(parser)?;
        if spec.partitioning == Partitioning::Evenly && eat(parser, "SHUFFLE") {
            let seed = eat(parser, "SEED").then(|| seed(parser)).transpose()?;
            spec.partitioning = Partitioning::Shuffle { seed };
        }
    } else if eat(parser, "BROADCAST") {
        expect(parser, "TO")?;
        spec.partitioning = Partitioning::Broadcast;
        spec.partitions = partitions(parser)?;
    } else if eat(parser, "SHARED") {
        spec.partitioning = Partitioning::Shared;
    }
    if eat(parser, "WITH") {
        parser.expect_token(&Token::LParen)?;
        let options = parser.parse_comma_separated(|parser| {
            let name = parser.parse_identifier()?.value;
            parser.expect_token(&Token::Eq)?;
            let value = parser.parse_value()?.value;
            Ok((name, value.clone().into_string().unwrap_or_else(|| value.to_string())))
        })?;
        parser.expect_token(&Token::RParen)?;
        for (name, value) in options {
            let name = resolve_name("exchange option", &name, &OPTIONS)?;
            let wrong = |why| invalid(format!("cannot set {name} to '{value}': {why}"));
            spec.set(name, &value).map_err(wrong)?;
        }
    }
    Ok(spec)
}

fn columns(parser: &mut Parser<'_>) -> Result<Vec<(String, String)>> {
    if !parser.consume_token(&Token::LParen) {
        return Ok(Vec::new());
    }
    let definitions = parser.parse_comma_separated(Parser::parse_column_def)?;
    parser.expect_token(&Token::RParen)?;
    let mut columns = Vec::<(String, String)>::new();
    for column in definitions {
        let Ident { value: name, .. } = column.name;
        if let Some(option) =
            column.options.iter().find(|it| !matches!(it.option, ColumnOption::Null))
        {
            return Err(invalid(format!(
                "the column '{name}' cannot be {option}: an exchange's columns have only a type"
            )));
        } else if columns.iter().any(|(other, _)| same(other, &name)) {
            return Err(invalid(format!("the column '{name}' is declared twice")));
        } else if columns.len() == MAX_COLUMNS {
            return Err(invalid(format!("an exchange declares at most {MAX_COLUMNS} columns")));
        }
        columns.push((name, column.data_type.to_string()));
    }
    Ok(columns)
}

/// What follows `PARTITION`, up to `INTO`.
fn partitioning(parser: &mut Parser<'_>, sql: &str) -> Result<Partitioning> {
    if eat(parser, "EVENLY") {
        return Ok(Partitioning::Evenly);
    }
    expect(parser, "BY")?;
    if eat(parser, "HASH") {
        return keys(parser).map(Partitioning::Hash);
    } else if eat(parser, "RANGE") {
        return keys(parser).map(Partitioning::Range);
    } else if !parser.consume_token(&Token::LParen) {
        return Ok(
            parser.expected("HASH, RANGE or an expression in brackets", parser.peek_token())?
        );
    }
    // sqlparser does not always print an expression so that it means the same.
    let start = offset(sql, parser.peek_token().span.start);
    limits::flatten_and_check_expr(&mut parser.parse_expr()?)?;
    let end = offset(sql, parser.expect_token(&Token::RParen)?.span.start);
    Ok(Partitioning::Expression(sql[start..end].trim().to_owned()))
}

/// The byte at a line and a column, which count characters from 1.
fn offset(sql: &str, at: Location) -> usize {
    let line: usize =
        sql.split_inclusive('\n').take((at.line as usize).saturating_sub(1)).map(str::len).sum();
    let before = sql[line..].chars().take((at.column as usize).saturating_sub(1));
    line + before.map(char::len_utf8).sum::<usize>()
}

fn keys(parser: &mut Parser<'_>) -> Result<Vec<String>> {
    parser.expect_token(&Token::LParen)?;
    let keys = parser.parse_comma_separated(Parser::parse_identifier)?;
    parser.expect_token(&Token::RParen)?;
    Ok(keys.into_iter().map(|key| key.value).collect())
}

fn seed(parser: &mut Parser<'_>) -> Result<u64> {
    let token = parser.next_token();
    match &token.token {
        Token::Number(digits, _) if let Ok(seed) = digits.parse() => Ok(seed),
        _ => Ok(parser.expected("a seed, which is a whole number from 0", token)?),
    }
}

fn partitions(parser: &mut Parser<'_>) -> Result<usize> {
    let token = parser.next_token();
    let Token::Number(digits, _) = &token.token else {
        return Ok(parser.expected("the number of partitions", token)?);
    };
    digits.parse().ok().filter(|count| (1..=MAX_LANES).contains(count)).ok_or_else(|| {
        invalid(format!("an exchange has 1 to {MAX_LANES} partitions, not {digits}"))
    })
}

fn duration(text: &str) -> Result<Duration, String> {
    let time = parse_duration(text).ok().filter(|time| time.as_millis() > 0);
    time.ok_or_else(|| "use a time from 1ms to 365d, such as 500ms, 2s, 5m or 1h".to_owned())
}

impl ExchangeSpec {
    /// The memory for all partitions. The default grows with them, since small pages cost time.
    pub fn buffer_bytes(&self, memory_limit: usize) -> usize {
        let for_partitions = (self.partitions * BYTES_PER_PARTITION).min(memory_limit / 8);
        self.buffer_size.unwrap_or(for_partitions.max(USUAL_BUFFER_BYTES))
    }

    fn set(&mut self, name: &str, value: &str) -> Result<(), String> {
        let flag = || value.to_ascii_lowercase().parse().map_err(|_| "use true or false");
        match name {
            "buffer_size" => match parse_size(value)? {
                0 => return Err("it must be above 0".to_owned()),
                bytes => self.buffer_size = Some(bytes),
            },
            "retain" => self.retain = flag()?,
            "commit" => self.commit = flag()?,
            "serve_from" => match value.trim().to_ascii_lowercase().as_str() {
                "coordinator" => self.is_on_workers = Some(false),
                "workers" => self.is_on_workers = Some(true),
                _ => return Err("use coordinator or workers".to_owned()),
            },
            "stall_timeout" => self.stall_timeout = duration(value)?,
            "idle_timeout" => self.idle_timeout = duration(value)?,
            _ => {
                let count = value.parse().ok().filter(|count| (1..=MAX_PRODUCERS).contains(count));
                self.producers = count.ok_or(format!("use 1 to {MAX_PRODUCERS}"))?;
            }
        }
        Ok(())
    }

    pub(super) fn check(&self, has_query: bool) -> Result<()> {
        let fault = if self.name.is_empty() || self.name.len() > MAX_NAME_BYTES {
            format!("an exchange's name has 1 to {MAX_NAME_BYTES} bytes")
        } else if self.name.starts_with(INTERNAL_PREFIX) {
            format!("an exchange's name cannot begin with {INTERNAL_PREFIX}")
        } else if self.partitioning == Partitioning::Shared && self.retain {
            "SHARED cannot have retain = true: each page goes to whichever reader asks".to_owned()
        } else if !has_query && matches!(self.partitioning, Partitioning::Range(_)) {
            "PARTITION BY RANGE needs AS and a query".to_owned()
        } else if has_query && (self.producers > 1 || self.commit) {
            "producers and commit are for uploads, so they cannot go with AS".to_owned()
        } else {
            return Ok(());
        };
        Err(invalid(fault))
    }
}

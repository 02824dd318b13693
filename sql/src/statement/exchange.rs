//! `CREATE EXCHANGE`, from its name up to `AS`.
//!
//! It yields an [`ExchangeSpec`] with every option checked and every default filled in. The keys stay
//! names until the exchange has a schema, which for uploads is much later.

use std::time::Duration;

use datafusion::common::Result;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;
use flightx_exchange::MAX_LANES;
use flightx_exchange::internal::Routing;
use flightx_tables::names::resolve_name;
use flightx_tables::units::{parse_duration, parse_size};

use super::tokens::{eat, expect, invalid};

/// The names of the buffers inside queries begin with this, and no named exchange's does.
pub const INTERNAL_PREFIX: char = '@';
const MAX_NAME_BYTES: usize = 255;
const MAX_PRODUCERS: usize = 4096;
const OPTIONS: [&str; 6] =
    ["buffer_size", "retain", "stall_timeout", "idle_timeout", "producers", "commit"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExchangeSpec {
    pub name: String,
    /// SHARED is a round robin with one partition, whose readers take turns.
    pub routing: Routing,
    /// The columns of a hash, as they were written.
    pub keys: Vec<String>,
    pub partitions: usize,
    pub buffer_size: usize,
    pub retain: bool,
    pub stall_timeout: Duration,
    pub idle_timeout: Duration,
    pub producers: usize,
    pub commit: bool,
}

pub(super) fn parse(parser: &mut Parser<'_>) -> Result<ExchangeSpec> {
    let name = parser.parse_identifier()?.value;
    let mut spec = ExchangeSpec {
        name,
        routing: Routing::Single,
        keys: Vec::new(),
        partitions: 1,
        buffer_size: 32 << 20,
        retain: false,
        stall_timeout: Duration::from_secs(2),
        idle_timeout: Duration::from_secs(3600),
        producers: 1,
        commit: false,
    };
    if eat(parser, "PARTITION") {
        expect(parser, "BY HASH")?;
        parser.expect_token(&Token::LParen)?;
        let keys = parser.parse_comma_separated(Parser::parse_identifier)?;
        parser.expect_token(&Token::RParen)?;
        expect(parser, "INTO")?;
        spec.routing = Routing::Hash;
        spec.keys = keys.into_iter().map(|key| key.value).collect();
        spec.partitions = partitions(parser)?;
    } else if eat(parser, "BROADCAST") {
        expect(parser, "TO")?;
        spec.routing = Routing::Broadcast;
        spec.partitions = partitions(parser)?;
    } else if eat(parser, "SHARED") {
        spec.routing = Routing::RoundRobin;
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
    fn set(&mut self, name: &str, value: &str) -> Result<(), String> {
        let flag = || value.to_ascii_lowercase().parse().map_err(|_| "use true or false");
        match name {
            "buffer_size" => match parse_size(value)? {
                0 => return Err("it must be above 0".to_owned()),
                bytes => self.buffer_size = bytes,
            },
            "retain" => self.retain = flag()?,
            "commit" => self.commit = flag()?,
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
        } else if self.routing == Routing::RoundRobin && self.retain {
            "SHARED cannot have retain = true: each page goes to whichever reader asks".to_owned()
        } else if has_query && (self.producers > 1 || self.commit) {
            "producers and commit are for uploads, so they cannot go with AS".to_owned()
        } else {
            return Ok(());
        };
        Err(invalid(fault))
    }
}

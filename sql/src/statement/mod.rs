//! SQL text as a statement. DataFusion's parser knows none of flightx's own statements or EXPLAIN
//! options, so they are read first, from the same tokens.

mod exchange;
mod limits;
mod materialized;
mod redact;
#[cfg(test)]
mod tests;
mod tokens;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::sql::parser::{self, DFParser, DFParserBuilder, ParserInput};
use datafusion::sql::sqlparser::dialect::dialect_from_str;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};

pub use self::exchange::{ExchangeSpec, INTERNAL_PREFIX, Partitioning};
pub use self::limits::{MAX_SQL_BYTES, check_length, too_deep};
pub use self::redact::Redacted;
use self::tokens::{choose, eat, expect, invalid, is_at_end, is_word};

/// A statement that DataFusion's parser has read, for [`plan`](crate::plan) to take.
pub struct Syntax(pub(crate) Box<parser::Statement>);

impl Syntax {
    pub fn is_copy(&self) -> bool {
        matches!(*self.0, parser::Statement::CopyTo(_))
    }

    /// Whether it creates a table or a view that belongs to the SQL session.
    pub fn is_temporary(&self) -> bool {
        use datafusion::sql::sqlparser::ast::Statement::{CreateTable, CreateView};
        match &*self.0 {
            parser::Statement::CreateExternalTable(table) => table.temporary,
            parser::Statement::Statement(inner) if let CreateTable(table) = &**inner => {
                table.temporary
            }
            parser::Statement::Statement(inner) if let CreateView(view) = &**inner => {
                view.temporary
            }
            _ => false,
        }
    }

    /// Whether planning it also carries it out.
    pub fn is_done_by_planning(&self) -> bool {
        matches!(*self.0, parser::Statement::CreateExternalTable(_))
    }

    /// False for the statements that are DataFusion's own additions, none of which is a query.
    pub fn may_be_query(&self) -> bool {
        matches!(*self.0, parser::Statement::Statement(_))
    }
}

pub enum Statement {
    DataFusion(Syntax),
    /// SHOW and DESCRIBE of DataFusion's, which read only the catalog and so never queue.
    Catalog(Syntax),
    Explain(Explain, Syntax),
    ExplainExchange(Explain, ExchangeSpec, Syntax),
    Show(Listing),
    Kill(String),
    CreateExchange(ExchangeSpec, Option<Syntax>),
    DropExchange {
        name: String,
        if_exists: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Listing {
    Workers,
    Queries,
    Exchanges,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Explain {
    pub analyze: bool,
    pub verbose: bool,
    pub logical: bool,
    pub format: Format,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    #[default]
    Text,
    Json,
    Graphviz,
}

/// Parses exactly one statement. Each `?` becomes the next of `$1`, `$2` and so on.
pub fn parse(sql: &str, options: &ConfigOptions) -> Result<Statement> {
    check_length(sql.len())?;
    let dialect = dialect_from_str(options.sql_parser.dialect)
        .ok_or_else(|| invalid("the session's SQL dialect is not known"))?;
    let sql = sql.trim_start_matches('\u{feff}');
    limits::check_beginnings(&*dialect, sql)?;
    let tokens = Tokenizer::new(&*dialect, sql).tokenize_with_location();
    let mut tokens = tokens.map_err(ParserError::from)?;
    limits::check_tokens(&tokens)?;
    let marks = tokens.iter_mut().filter(|t| matches!(&t.token, Token::Placeholder(p) if p == "?"));
    for (index, mark) in marks.enumerate() {
        mark.token = Token::Placeholder(format!("${}", index + 1));
    }
    let choices = materialized::Choices::take_from(&mut tokens);
    let mut parser = DFParserBuilder::new(ParserInput::Tokens(tokens))
        .with_dialect(&*dialect)
        .with_recursion_limit(limits::PARSER_DEPTH)
        .build()?;
    if is_at_end(&mut parser.parser) {
        return Err(invalid("there is no statement to run"));
    }
    let mut statement = statement(&mut parser, sql)?;
    if let Statement::DataFusion(syntax)
    | Statement::Catalog(syntax)
    | Statement::Explain(_, syntax)
    | Statement::ExplainExchange(_, _, syntax)
    | Statement::CreateExchange(_, Some(syntax)) = &mut statement
    {
        choices.put_into(&mut syntax.0)?;
    }
    let next = parser.parser.peek_token();
    match next.token {
        _ if is_at_end(&mut parser.parser) => Ok(statement),
        Token::SemiColon => Err(invalid("send one statement at a time")),
        _ => Ok(parser.parser.expected("end of statement", next)?),
    }
}

fn statement(outer: &mut DFParser<'_>, sql: &str) -> Result<Statement> {
    let parser = &mut outer.parser;
    let first = parser.peek_token().token;
    Ok(if eat(parser, "SHOW WORKERS") {
        Statement::Show(Listing::Workers)
    } else if eat(parser, "SHOW QUERIES") {
        Statement::Show(Listing::Queries)
    } else if eat(parser, "SHOW EXCHANGES") {
        Statement::Show(Listing::Exchanges)
    } else if eat(parser, "KILL") {
        expect(parser, "QUERY")?;
        Statement::Kill(parser.parse_literal_string()?)
    } else if eat(parser, "DROP EXCHANGE") {
        let if_exists = eat(parser, "IF EXISTS");
        Statement::DropExchange { name: parser.parse_identifier()?.value, if_exists }
    } else if eat(parser, "CREATE EXCHANGE") {
        let spec = exchange::parse(parser, sql)?;
        let query = eat(parser, "AS").then(|| inner(outer)).transpose()?;
        spec.check(query.is_some())?;
        Statement::CreateExchange(spec, query)
    } else if eat(parser, "EXPLAIN") {
        let options = explain(parser)?;
        if !eat(parser, "CREATE EXCHANGE") {
            return Ok(Statement::Explain(options, inner(outer)?));
        }
        let spec = exchange::parse(parser, sql)?;
        spec.check(true)?;
        expect(parser, "AS")?;
        Statement::ExplainExchange(options, spec, inner(outer)?)
    } else if ["SHOW", "DESCRIBE", "DESC"].iter().any(|word| is_word(&first, word)) {
        Statement::Catalog(inner(outer)?)
    } else {
        Statement::DataFusion(inner(outer)?)
    })
}

fn inner(parser: &mut DFParser<'_>) -> Result<Syntax> {
    if is_word(&parser.parser.peek_token_ref().token, "EXPLAIN") {
        return Ok(parser.parser.expected("a query", parser.parser.peek_token())?);
    }
    let mut statement = Box::new(parser.parse_statement()?);
    limits::flatten_and_check(&mut statement)?;
    Ok(Syntax(statement))
}

fn explain(parser: &mut Parser<'_>) -> Result<Explain> {
    let mut options = Explain::default();
    let second = parser.peek_nth_token(1).token;
    let opens_query = second == Token::LParen
        || ["SELECT", "WITH", "VALUES", "FROM", "TABLE"].iter().any(|word| is_word(&second, word));
    if !opens_query && parser.consume_token(&Token::LParen) {
        loop {
            if !explain_option(parser, &mut options)? {
                parser.expected::<()>("TYPE, FORMAT, ANALYZE or VERBOSE", parser.peek_token())?;
            }
            if !parser.consume_token(&Token::Comma) {
                break;
            }
        }
        parser.expect_token(&Token::RParen)?;
    }
    while explain_option(parser, &mut options)? {}
    if options.logical && (options.analyze || options.format != Format::Text) {
        return Err(invalid("TYPE LOGICAL is only shown as text, and without ANALYZE"));
    }
    Ok(options)
}

fn explain_option(parser: &mut Parser<'_>, options: &mut Explain) -> Result<bool> {
    let flag = |parser: &mut Parser<'_>| eat(parser, "TRUE") || !eat(parser, "FALSE");
    if eat(parser, "ANALYZE") {
        options.analyze = flag(parser);
    } else if eat(parser, "VERBOSE") {
        options.verbose = flag(parser);
    } else if eat(parser, "TYPE") {
        options.logical = choose(parser, &[("DISTRIBUTED", false), ("LOGICAL", true)])?;
    } else if eat(parser, "FORMAT") {
        let formats =
            [("TEXT", Format::Text), ("JSON", Format::Json), ("GRAPHVIZ", Format::Graphviz)];
        options.format = choose(parser, &formats)?;
    } else {
        return Ok(false);
    }
    Ok(true)
}

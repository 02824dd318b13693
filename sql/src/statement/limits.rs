//! How large and how deep a statement may be, so that no stack can overflow on one.
//!
//! The parser makes a tree as deep as a chain of operators is long. So the tokens are checked before
//! there is a tree, chains of AND and OR are then balanced, and what remains is measured.

use datafusion::common::{Result, resources_err};
use datafusion::sql::parser::{CopyToSource, Statement};
use datafusion::sql::sqlparser::ast::{BinaryOperator, Expr, TableFactor, Value};
use datafusion::sql::sqlparser::dialect::Dialect;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};
use flightx_functions::Scope;
use flightx_tables::units::format_size;

use super::tokens::invalid;
use crate::walk::{Pass, walk};

pub const MAX_SQL_BYTES: usize = 16 << 20;
const FIRST_CHECKED_BYTES: usize = 640 << 10;
/// What a long list of values takes as syntax, and in the copies of its plan.
const PLANNING_BYTES_PER_TOKEN: usize = 400;
const LEAST_PLANNING_BYTES: usize = 64 << 20;
/// Each doubles the grouping sets.
const MAX_CUBE_COLUMNS: usize = 16;
const MAX_NESTING: usize = 1000;
/// The parser takes several of its own levels for one of a subquery.
pub(super) const PARSER_DEPTH: usize = 4 * MAX_NESTING + 100;
/// Operators on one path down an expression, such as the terms of a sum.
const MAX_EXPRESSION_DEPTH: usize = 4 * MAX_NESTING + 100;
/// Tokens between two commas, with those of the brackets around them.
const MAX_RUN_TOKENS: usize = 500_000;
const MAX_SET_OPERATIONS: usize = 4096;
/// Each join, and each WITH query that reads the one before, makes the plan deeper.
const MAX_TABLES: usize = 5000;
/// Shorter chains keep the shape that they were written in.
const LONG_CHAIN: usize = 32;

/// The message for a statement past the parser's depth, or past that of its tokens.
pub fn too_deep() -> String {
    format!("the statement is nested too deeply: the limit is {MAX_NESTING} levels")
}

pub fn check_length(bytes: usize) -> Result<()> {
    if bytes > MAX_SQL_BYTES {
        return Err(invalid(format!("the statement has {bytes} bytes, and the limit is 16 MiB")));
    }
    Ok(())
}

/// Tokens take up to 90 times the memory of their text. So a long statement is first checked by ever
/// longer beginnings, and one that is past a limit costs little more than the part that shows it.
pub(super) fn check_beginnings(dialect: &dyn Dialect, sql: &str) -> Result<()> {
    let lengths = std::iter::successors(Some(FIRST_CHECKED_BYTES), |bytes| Some(bytes * 2));
    for length in lengths.take_while(|length| *length < sql.len()) {
        let mut tokens = Vec::new();
        let beginning = &sql[..sql.floor_char_boundary(length)];
        // The cut may be inside a token. An error that is real comes again with the whole text.
        let _ = Tokenizer::new(dialect, beginning).tokenize_with_location_into_buf(&mut tokens);
        check_tokens(&tokens)?;
    }
    Ok(())
}

/// A bracket or a CASE that has not been closed.
struct Opened {
    /// The run of tokens that led up to it.
    run: usize,
    is_case: bool,
}

pub(super) fn check_tokens(tokens: &[TokenWithSpan]) -> Result<()> {
    use Keyword::{CASE, END, EXCEPT, INTERSECT, MINUS, NOT, UNION};
    let mut run = 0;
    let mut opened = Vec::<Opened>::new();
    let mut set_operations = 0;
    // Signs and NOTs in a row, and the `[]` in a row of a type, nest without being closed.
    let mut prefixes = 0;
    let mut dimensions = 0;
    let mut previous = &Token::EOF;
    let memory_bytes = Scope::largest_value_bytes();
    let mut affordable = memory_bytes.max(LEAST_PLANNING_BYTES) / PLANNING_BYTES_PER_TOKEN;
    for token in tokens.iter().map(|token| &token.token) {
        let keyword = match token {
            Token::Whitespace(_) => continue,
            Token::Word(word) if *previous != Token::Period => word.keyword,
            _ => Keyword::NoKeyword,
        };
        match token {
            Token::LParen | Token::LBracket | Token::LBrace => {
                opened.push(Opened { run, is_case: false });
            }
            Token::RParen | Token::RBracket | Token::RBrace | Token::Comma => {
                // No CASE reaches past these, so any that is still open was a name.
                while opened.pop_if(|open| open.is_case).is_some() {}
                run = opened.last().map_or(0, |open| open.run);
                opened.pop_if(|_| *token != Token::Comma);
            }
            _ if keyword == CASE => opened.push(Opened { run, is_case: true }),
            _ if keyword == END => drop(opened.pop_if(|open| open.is_case)),
            _ => {
                set_operations += usize::from(matches!(keyword, UNION | INTERSECT | EXCEPT | MINUS))
            }
        }
        let is_prefix = keyword == NOT || matches!(token, Token::Minus | Token::Plus);
        prefixes = if is_prefix { prefixes + 1 } else { 0 };
        dimensions = match (previous, token) {
            (Token::LBracket, Token::RBracket) => dimensions + 1,
            (_, Token::LBracket) => dimensions,
            _ => 0,
        };
        run += 1;
        affordable -= 1;
        previous = token;
        if opened.len() + prefixes + dimensions > MAX_NESTING {
            return Err(invalid(too_deep()));
        } else if run > MAX_RUN_TOKENS {
            let message =
                format!("an expression is too long: the limit is {MAX_RUN_TOKENS} tokens");
            return Err(invalid(message));
        } else if affordable == 0 {
            let limit = format_size(memory_bytes as u64);
            return resources_err!(
                "the statement is too long to plan within the memory limit of {limit} (--memory-limit)"
            );
        } else if set_operations > MAX_SET_OPERATIONS {
            let message = format!("too many set operations: the limit is {MAX_SET_OPERATIONS}");
            return Err(invalid(message));
        }
    }
    Ok(())
}

pub(super) fn flatten_and_check(statement: &mut Statement) -> Result<()> {
    let mut balancer = Balancer { depth: 0, tables: 0 };
    match statement {
        Statement::Statement(statement) => walk(statement, &mut balancer),
        Statement::CopyTo(copy) => match &mut copy.source {
            CopyToSource::Query(query) => walk(query, &mut balancer),
            CopyToSource::Relation(_) => Ok(()),
        },
        _ => Ok(()),
    }
}

pub(super) fn flatten_and_check_expr(expr: &mut Expr) -> Result<()> {
    walk(expr, &mut Balancer { depth: 0, tables: 0 })
}

struct Balancer {
    depth: usize,
    tables: usize,
}

impl Pass for Balancer {
    fn enter_expr(&mut self, expr: &mut Expr) -> Result<()> {
        self.depth += 1;
        if self.depth > MAX_EXPRESSION_DEPTH {
            return Err(invalid(format!(
                "{}, or {} operators in a row",
                too_deep(),
                4 * MAX_NESTING
            )));
        }
        if matches!(expr, Expr::Cube(columns) if columns.len() > MAX_CUBE_COLUMNS) {
            return Err(invalid(format!(
                "CUBE has too many columns: the limit is {MAX_CUBE_COLUMNS}"
            )));
        }
        balance(expr);
        Ok(())
    }

    fn leave_expr(&mut self, _: &mut Expr) {
        self.depth -= 1;
    }

    fn enter_table_factor(&mut self, _: &mut TableFactor) -> Result<()> {
        self.tables += 1;
        if self.tables > MAX_TABLES {
            let message =
                format!("too many tables and subqueries in FROM: the limit is {MAX_TABLES}");
            return Err(invalid(message));
        }
        Ok(())
    }
}

/// Makes a long chain of ANDs or of ORs a balanced tree, with its terms in the same order.
fn balance(expr: &mut Expr) {
    let Expr::BinaryOp { op: chained @ (BinaryOperator::And | BinaryOperator::Or), .. } = expr
    else {
        return;
    };
    let chained = chained.clone();
    let links = std::iter::successors(Some(&*expr), |link| match link {
        Expr::BinaryOp { left, op, .. } if *op == chained => Some(&**left),
        _ => None,
    });
    if links.take(LONG_CHAIN).count() < LONG_CHAIN {
        return;
    }
    let mut rest = std::mem::replace(expr, Expr::value(Value::Null));
    let mut terms = Vec::new();
    loop {
        match rest {
            Expr::BinaryOp { left, op, right } if op == chained => {
                terms.push(*right);
                rest = *left;
            }
            first => break terms.push(first),
        }
    }
    terms.reverse();
    while terms.len() > 1 {
        let mut level = std::mem::take(&mut terms).into_iter();
        while let Some(left) = level.next() {
            terms.push(match level.next() {
                Some(right) => {
                    Expr::BinaryOp { left: left.into(), op: chained.clone(), right: right.into() }
                }
                None => left,
            });
        }
    }
    *expr = terms.remove(0);
}

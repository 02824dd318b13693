//! Random expressions that cannot fail, and whose value does not depend on the order of rows.

use super::Dice;

pub const TEXTS: [&str; 8] = [
    "a",
    "",
    "b",
    "ab",
    "é",
    "twelve bytes",
    "more than twelve bytes",
    "more than twelve bytes too",
];

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Integer,
    Fraction,
    Text,
    Date,
}

/// A column or an expression.
#[derive(Clone)]
pub struct Term {
    pub sql: String,
    pub kind: Kind,
}

pub fn list(terms: &[Term]) -> String {
    terms.iter().map(|term| &*term.sql).collect::<Vec<_>>().join(", ")
}

impl Dice {
    pub fn literal(&mut self, kind: Kind) -> String {
        match kind {
            Kind::Integer => self.below(12).to_string(),
            Kind::Fraction => format!("{}.25", self.below(4)),
            Kind::Text => format!("'{}'", self.pick(&TEXTS)),
            Kind::Date => format!("DATE '1970-01-0{}'", 1 + self.below(9)),
        }
    }

    /// One of `columns` that is of this kind, or else a literal.
    pub fn column(&mut self, columns: &[Term], kind: Kind) -> String {
        let fitting: Vec<_> = columns.iter().filter(|column| column.kind == kind).collect();
        if fitting.is_empty() { self.literal(kind) } else { self.pick(&fitting).sql.clone() }
    }

    /// From one to `most` of `terms`, in any order.
    pub fn some(&mut self, terms: &[Term], most: usize) -> Vec<Term> {
        let mut chosen = self.shuffled(terms);
        chosen.truncate(1 + self.below(most));
        chosen
    }

    pub fn shuffled(&mut self, terms: &[Term]) -> Vec<Term> {
        let mut rest = terms.to_vec();
        terms.iter().map(|_| rest.swap_remove(self.below(rest.len()))).collect()
    }

    /// Mostly a plain column, which is what the optimizer reasons about.
    pub fn value(&mut self, columns: &[Term], kind: Kind) -> String {
        let (a, b) = (self.column(columns, kind), self.column(columns, kind));
        match (self.below(16), kind) {
            (0, _) => format!("coalesce({a}, {})", self.literal(kind)),
            (1, _) => format!("CASE WHEN {} THEN {a} END", self.comparison(columns)),
            (2, Kind::Integer) => format!("({a} % {})", 1 + self.below(5)),
            (3, Kind::Integer | Kind::Fraction) => format!("({a} + {b})"),
            (2, Kind::Text) => format!("substr({a}, 1, 2)"),
            _ => a,
        }
    }

    fn comparison(&mut self, columns: &[Term]) -> String {
        let Term { sql, kind } = self.pick(columns);
        let (literal, other) = (self.literal(kind), self.value(columns, kind));
        match self.below(10) {
            0 => format!("{sql} IS NOT NULL"),
            1 => format!("({sql} IS NULL OR {sql} < {literal})"),
            2 => format!("{sql} IN ({literal}, {})", self.literal(kind)),
            3 => format!("{sql} = {literal}"),
            4 => format!("{sql} {} {other}", self.pick(&["=", "<=", ">="])),
            _ => format!("{sql} {} {literal}", self.pick(&["<", ">", "<=", ">=", "<>"])),
        }
    }

    pub fn condition(&mut self, columns: &[Term]) -> String {
        let (a, b) = (self.comparison(columns), self.comparison(columns));
        match self.below(8) {
            0 => format!("{a} AND {b}"),
            1 | 2 => format!("({a} OR {b})"),
            _ => a,
        }
    }

    /// A kind that both sides have, if there is one.
    pub fn common_kind(&mut self, left: &[Term], right: &[Term]) -> Kind {
        let kinds = left.iter().map(|column| column.kind);
        let kinds: Vec<_> = kinds.filter(|kind| right.iter().any(|c| c.kind == *kind)).collect();
        if kinds.is_empty() { Kind::Integer } else { self.pick(&kinds) }
    }

    pub fn compare_sides(&mut self, left: &[Term], operator: &str, right: &[Term]) -> String {
        let kind = self.common_kind(left, right);
        format!("({} {operator} {})", self.value(left, kind), self.value(right, kind))
    }

    pub fn order(&mut self, keys: &[Term]) -> String {
        let ways = ["", "", "", " DESC", " NULLS FIRST", " DESC NULLS LAST"];
        let keys: Vec<_> =
            keys.iter().map(|key| format!("{}{}", key.sql, self.pick(&ways))).collect();
        format!("ORDER BY {}", keys.join(", "))
    }

    /// An order in which only equal rows tie.
    pub fn total_order(&mut self, columns: &[Term]) -> String {
        let keys = self.shuffled(columns);
        self.order(&keys)
    }

    pub fn aggregate(&mut self, columns: &[Term]) -> Term {
        let Term { sql: any, kind } = self.pick(columns);
        let (number, text) = (self.value(columns, Kind::Integer), self.column(columns, Kind::Text));
        let (sql, kind) = match self.below(12) {
            0 => ("count(*)".to_owned(), Kind::Integer),
            1 => (format!("count({any})"), Kind::Integer),
            2 => (format!("count(DISTINCT {any})"), Kind::Integer),
            3 => (format!("min({any})"), kind),
            4 => (format!("max({any})"), kind),
            5 => {
                (format!("sum({number}) FILTER (WHERE {})", self.condition(columns)), Kind::Integer)
            }
            6 => (format!("CAST(floor(avg({number})) AS BIGINT)"), Kind::Integer),
            7 => (format!("first_value({any} {})", self.total_order(columns)), kind),
            8 => (format!("md5(string_agg({text}, ',' ORDER BY {text} DESC))"), Kind::Text),
            9 => (format!("sum({})", self.value(columns, Kind::Fraction)), Kind::Fraction),
            10 => (format!("sum(DISTINCT {number})"), Kind::Integer),
            _ => (format!("sum({number})"), Kind::Integer),
        };
        Term { sql, kind }
    }

    /// Unless `by_position`, it gives equal rows equal values, so that several can stand together.
    pub fn window(&mut self, columns: &[Term], by_position: bool) -> Term {
        let partition = match self.percent(75) {
            true => format!("PARTITION BY {} ", list(&self.some(columns, 2))),
            false => String::new(),
        };
        let Term { sql: any, kind } = self.pick(columns);
        let (number, keys) = (self.value(columns, Kind::Integer), self.some(columns, 2));
        let (partial, total) = (self.order(&keys), self.total_order(columns));
        let filter = format!(" FILTER (WHERE {})", self.condition(columns));
        let (filter, nulls) = (self.pick(&["", "", &filter]), self.pick(&["", " IGNORE NULLS"]));
        let rows = format!("{total} ROWS BETWEEN 2 PRECEDING AND 1 FOLLOWING");
        let (function, order, kind) = match self.below(if by_position { 10 } else { 5 }) {
            0 => ("rank()".to_owned(), partial, Kind::Integer),
            1 => ("dense_rank()".to_owned(), partial, Kind::Integer),
            2 => (format!("sum({number}){filter}"), partial, Kind::Integer),
            3 => (format!("count(*){filter}"), String::new(), Kind::Integer),
            4 => (format!("max({any})"), String::new(), kind),
            5 | 6 => ("row_number()".to_owned(), total, Kind::Integer),
            7 => (
                format!("{}({any}){nulls}", self.pick(&["lag", "lead", "first_value"])),
                total,
                kind,
            ),
            8 => ("ntile(3)".to_owned(), total, Kind::Integer),
            _ => (format!("sum({number})"), rows, Kind::Integer),
        };
        let sql = format!("{function} OVER ({partition}{order})");
        // Ranks are unsigned, and would turn into decimals next to other integers.
        Term {
            sql: if kind == Kind::Integer { format!("CAST({sql} AS BIGINT)") } else { sql },
            kind,
        }
    }
}

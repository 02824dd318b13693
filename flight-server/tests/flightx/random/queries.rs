//! Random queries that have exactly one right answer.

use super::Dice;
use super::expressions::{Kind, Term, list};
use super::tables::{COLUMNS, TABLES};

/// A join's inputs are cut down until it is expected to yield no more than this.
const MOST_ROWS: usize = 3000;

/// A query whose columns have names that are used nowhere else.
struct Relation {
    sql: String,
    columns: Vec<Term>,
    /// A rough guess.
    rows: usize,
}

pub struct Generator {
    dice: Dice,
    names: usize,
}

impl Generator {
    pub fn new(dice: Dice) -> Self {
        Self { dice, names: 0 }
    }

    /// A query, and by how many of its first columns it is sorted.
    pub fn query(mut self) -> (String, usize) {
        let depth = self.dice.pick(&[1, 2, 2, 3, 3, 4]);
        let input = self.relation(depth);
        let columns = self.dice.some(&input.columns, 6);
        let (sorted_by, limit) = match self.dice.below(4) {
            0 => (1, String::new()),
            1 => (columns.len(), self.limit().0),
            _ => return (format!("SELECT {} FROM {}", list(&columns), self.nested(&input)), 0),
        };
        let (from, order) = (self.nested(&input), self.dice.order(&columns[..sorted_by]));
        (format!("SELECT {} FROM {from} {order} {limit}", list(&columns)), sorted_by)
    }

    fn name(&mut self, prefix: &str) -> String {
        self.names += 1;
        format!("{prefix}{}", self.names)
    }

    fn nested(&mut self, relation: &Relation) -> String {
        format!("({}) {}", relation.sql, self.name("r"))
    }

    fn select(&mut self, head: &str, terms: &[Term], tail: &str, rows: usize) -> Relation {
        let rename = |term: &Term| Term { sql: self.name("c"), kind: term.kind };
        let columns: Vec<_> = terms.iter().map(rename).collect();
        let items =
            terms.iter().zip(&columns).map(|(term, name)| format!("{} AS {}", term.sql, name.sql));
        let sql = format!("{head} {} FROM {tail}", items.collect::<Vec<_>>().join(", "));
        Relation { sql, columns, rows }
    }

    /// `terms` of `input`, with `rest` after the FROM clause.
    fn over(&mut self, input: &Relation, terms: &[Term], rest: &str) -> Relation {
        let tail = format!("{} {rest}", self.nested(input));
        self.select("SELECT", terms, tail.trim_end(), input.rows)
    }

    fn relation(&mut self, depth: usize) -> Relation {
        if depth == 0 {
            return self.leaf();
        }
        let input = self.relation(depth - 1);
        let other_depth = self.dice.below(depth);
        match self.dice.below(20) {
            0..=5 => self.join(input, other_depth),
            6..=8 => self.subquery(&input, other_depth),
            9..=11 => self.aggregate(&input),
            12 | 13 => self.window(&input),
            14..=16 => self.set_operation(&input, other_depth),
            17 => self.top(&input),
            _ => self.reshape(&input),
        }
    }

    fn leaf(&mut self) -> Relation {
        let term = |sql: &str, kind| Term { sql: sql.to_owned(), kind };
        let (number, text) = (term("v", Kind::Integer), term("w", Kind::Text));
        match self.dice.below(16) {
            0 => self.select("SELECT", &[number], "range(30) AS numbers(v)", 30),
            1 => {
                let values = "(VALUES (0, 'a'), (3, NULL), (NULL, 'b'), (3, '')) AS given(v, w)";
                self.select("SELECT", &[number, text], values, 4)
            }
            _ => {
                let (table, rows) = self.dice.pick(&TABLES);
                let all = COLUMNS.map(|(name, kind)| term(name, kind));
                let key = self.dice.below(3);
                let others: Vec<_> =
                    all.iter().filter(|c| c.sql != all[key].sql).cloned().collect();
                let terms = [vec![all[key].clone()], self.dice.some(&others, 3)].concat();
                let filter = format!("{table} WHERE {}", self.dice.condition(&all));
                let tail = if self.dice.percent(25) { &filter } else { table };
                self.select("SELECT", &terms, tail, rows)
            }
        }
    }

    fn limit(&mut self) -> (String, usize) {
        let rows = self.dice.pick(&[1, 3, 10, 40]);
        (format!("LIMIT {rows}{}", self.dice.pick(&["", "", " OFFSET 2"])), rows)
    }

    fn top(&mut self, input: &Relation) -> Relation {
        let (order, (limit, rows)) = (self.dice.total_order(&input.columns), self.limit());
        Relation { rows, ..self.over(input, &input.columns, &format!("{order} {limit}")) }
    }

    fn reshape(&mut self, input: &Relation) -> Relation {
        let columns = &input.columns;
        let mut terms = self.dice.some(columns, 4);
        let kind = self.dice.pick(columns).kind;
        match self.dice.below(7) {
            0 => {
                let tail = self.nested(input);
                return self.select("SELECT DISTINCT", &terms, &tail, input.rows);
            }
            1 => {
                let keys = self.dice.shuffled(columns);
                let tail = format!("{} {}", self.nested(input), self.dice.order(&keys));
                let head = format!("SELECT DISTINCT ON ({})", keys[0].sql);
                return self.select(&head, &terms, &tail, input.rows);
            }
            // Which rows an unsorted limit lets through is open, but not how many.
            2 => {
                let (limit, _) = self.limit();
                let limited = self.over(input, columns, &limit);
                let count = Term { sql: "count(*)".to_owned(), kind: Kind::Integer };
                return Relation { rows: 1, ..self.over(&limited, &[count], "") };
            }
            3 => {
                let [a, b] = [(); 2].map(|()| self.dice.column(columns, Kind::Integer));
                terms.push(Term { sql: format!("unnest([{a}, {b}])"), kind: Kind::Integer });
            }
            4 => terms.push(Term { sql: self.dice.literal(kind), kind }),
            _ => terms.push(Term { sql: self.dice.value(columns, kind), kind }),
        }
        let filter = format!("WHERE {}", self.dice.condition(columns));
        let filtered = self.dice.percent(60);
        self.over(input, &terms, if filtered { &filter } else { "" })
    }

    fn join(&mut self, mut left: Relation, depth: usize) -> Relation {
        let mut right = self.relation(depth);
        let operator = match self.dice.below(12) {
            0 => self.dice.pick(&["<", ">="]),
            1 => "IS NOT DISTINCT FROM",
            _ => "=",
        };
        let kinds = ["INNER", "INNER", "INNER", "LEFT", "LEFT", "RIGHT", "FULL", "FULL", "CROSS"];
        let filters = ["LEFT SEMI", "LEFT ANTI", "RIGHT SEMI", "RIGHT ANTI"];
        let kind = self.dice.pick(&[&kinds[..], &filters].concat());
        let one_in = if kind == "CROSS" || ["<", ">="].contains(&operator) { 1 } else { 8 };
        while left.rows * right.rows / one_in > MOST_ROWS {
            let larger = if left.rows > right.rows { &mut left } else { &mut right };
            *larger = self.top(larger);
        }
        if self.dice.percent(50) {
            std::mem::swap(&mut left, &mut right);
        }
        let (a, b) = (&left.columns, &right.columns);
        let both = [&a[..], b].concat();
        let mut on = format!("ON {}", self.dice.compare_sides(a, operator, b));
        match self.dice.below(8) {
            _ if kind == "CROSS" => on.clear(),
            0 => on += &format!(" AND {}", self.dice.compare_sides(a, "=", b)),
            1 => on += &format!(" AND {}", self.dice.compare_sides(a, "<>", b)),
            2 => on += &format!(" AND {}", self.dice.condition(&both)),
            _ => {}
        }
        let (terms, rows) = match kind.split_once(' ') {
            Some(("LEFT", _)) => (a.clone(), left.rows),
            Some(_) => (b.clone(), right.rows),
            None => {
                let terms = [self.dice.some(a, 3), self.dice.some(b, 3)].concat();
                (terms, (left.rows * right.rows / one_in).max(left.rows).max(right.rows))
            }
        };
        let tail = format!("{} {kind} JOIN {} {on}", self.nested(&left), self.nested(&right));
        self.select("SELECT", &terms, &tail, rows)
    }

    fn subquery(&mut self, input: &Relation, depth: usize) -> Relation {
        let inner = self.relation(depth);
        let (outer, from) = (&input.columns, self.nested(&inner));
        let kind = self.dice.common_kind(outer, &inner.columns);
        let (mine, theirs) = (self.dice.value(outer, kind), self.dice.column(&inner.columns, kind));
        let linked = format!("WHERE {}", self.dice.compare_sides(outer, "=", &inner.columns));
        let maybe_linked = if self.dice.percent(30) { &linked } else { "" };
        let not = self.dice.pick(&["", "NOT "]);
        let extreme = self.dice.pick(&["min", "max"]);
        let scalar = format!("(SELECT {extreme}({theirs}) FROM {from} {maybe_linked})");
        let mut filter = match self.dice.below(7) {
            0 | 1 => format!("{mine} {not}IN (SELECT {theirs} FROM {from} {maybe_linked})"),
            2 => format!("{not}EXISTS (SELECT 1 FROM {from} {linked})"),
            3 => format!("{not}EXISTS (SELECT 1 FROM {from} {linked} AND {theirs} <> {mine})"),
            4 | 5 => format!("{mine} {} {scalar}", self.dice.pick(&["=", "<=", ">="])),
            _ => {
                return self.over(input, &[&outer[..], &[Term { sql: scalar, kind }]].concat(), "");
            }
        };
        if self.dice.percent(25) {
            filter += &format!(" OR {}", self.dice.condition(outer));
        }
        self.over(input, outer, &format!("WHERE {filter}"))
    }

    fn aggregate(&mut self, input: &Relation) -> Relation {
        let mut keys = self.dice.some(&input.columns, 2);
        let rest = match self.dice.below(10) {
            0 | 1 => String::new(),
            2 => format!("GROUP BY {} ({})", self.dice.pick(&["ROLLUP", "CUBE"]), list(&keys)),
            3 => format!("GROUP BY {} HAVING count(*) > 1", list(&keys)),
            _ => format!("GROUP BY {}", list(&keys)),
        };
        let rows = if rest.is_empty() { 1 } else { input.rows.min(100) };
        keys.retain(|_| !rest.is_empty());
        for _ in 0..=self.dice.below(3) {
            keys.push(self.dice.aggregate(&input.columns));
        }
        Relation { rows, ..self.over(input, &keys, &rest) }
    }

    fn window(&mut self, input: &Relation) -> Relation {
        let mut terms = self.dice.some(&input.columns, 4);
        terms.push(self.dice.window(&input.columns, true));
        if self.dice.percent(30) {
            terms.push(self.dice.window(&input.columns, false));
        }
        self.over(input, &terms, "")
    }

    fn set_operation(&mut self, input: &Relation, depth: usize) -> Relation {
        let operator = self.dice.pick(&[
            "UNION ALL",
            "UNION ALL",
            "UNION ALL",
            "UNION",
            "INTERSECT",
            "EXCEPT",
        ]);
        let mut terms = self.dice.some(&input.columns, 3);
        let other = self.relation(depth);
        let alike = |term: &Term| Term { sql: self.dice.value(&other.columns, term.kind), ..*term };
        let mut other_terms: Vec<_> = terms.iter().map(alike).collect();
        if operator == "UNION ALL" && self.dice.percent(40) {
            terms.push(Term { sql: "1".to_owned(), kind: Kind::Integer });
            other_terms.push(Term { sql: "0".to_owned(), kind: Kind::Integer });
        }
        let (first, second) = (self.over(input, &terms, ""), self.over(&other, &other_terms, ""));
        let sql = format!("{} {operator} {}", first.sql, second.sql);
        Relation { sql, columns: first.columns, rows: first.rows + second.rows }
    }
}

//! The queries that give the rows of a named exchange their declared types and their partitions.
//!
//! Each is SQL over the rows, which it reads as `'$rows'`, and adds the last column `$partition`. RANGE and
//! SHUFFLE keep the rows first, since no row's partition is known until all have been seen.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use datafusion::catalog::view::ViewTable;
use datafusion::common::{DataFusionError, Result, internal_err, plan_err};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder, Projection, cast};
use flightx_functions::{can_pack, pack_row};
use flightx_tables::Access;
use flightx_tables::names::{fold, resolve_name};
use futures::FutureExt;
use futures::future::BoxFuture;

use crate::bind::Catalog;
use crate::optimize::optimize;
use crate::order::{OrderKeys, columns};
use crate::plan::plan_with;
use crate::statement::{ExchangeSpec, Partitioning, Statement, parse};

const OWN_NAMES: [&str; 5] = ["$partition", "$key", "$row", "$order", "$cast_order"];
/// Packing is a copy, which is taken not to pay for fewer columns.
const FEWEST_PACKED_COLUMNS: usize = 4;

/// Plans what one exchange does to its rows. It needs a thread of its own, as all planning does.
pub struct ExchangeRows<'a> {
    pub state: &'a SessionState,
    pub access: &'a Access,
    pub spec: &'a ExchangeSpec,
}

impl ExchangeRows<'_> {
    /// The schema that the exchange declares, if it does.
    pub async fn declared_schema(&self) -> Result<Option<SchemaRef>> {
        if self.spec.columns.is_empty() {
            return Ok(None);
        }
        let sql = format!("SELECT {}", self.casts(std::iter::repeat("NULL".to_owned())));
        let plan = self.plan(&sql, LogicalPlanBuilder::empty(false).build()?).await?;
        Ok(Some(Arc::clone(optimize(self.state, &plan, false)?.schema().inner())))
    }

    /// Gives the columns of `query` the declared names and types, by position.
    pub async fn cast(&self, query: LogicalPlan) -> Result<LogicalPlan> {
        let declared = self.spec.columns.len();
        let found = query.schema().fields().len();
        if declared == 0 {
            return Ok(query);
        } else if declared != found {
            return plan_err!(
                "the exchange declares {declared} columns, and its query has {found}"
            );
        }
        let (rows, names) = with_unique_names(query)?;
        let (rows, order) = without_order(rows, "$cast_order")?;
        let casts = self.casts(names.iter().map(|name| quoted(name)));
        self.plan(&format!("SELECT {casts} FROM '$rows' {order}"), rows).await
    }

    fn casts(&self, values: impl Iterator<Item = String>) -> String {
        let cast = |(value, (name, kind)): (String, &(String, String))| {
            format!("CAST({value} AS {kind}) AS {}", quoted(name))
        };
        values.zip(&self.spec.columns).map(cast).collect::<Vec<_>>().join(", ")
    }

    /// For a SHUFFLE, puts the columns that can be packed into one, the first. It returns those too, with their
    /// places, as they are to be unpacked.
    pub fn packed(&self, query: LogicalPlan) -> Result<(LogicalPlan, Vec<(usize, FieldRef)>)> {
        let is_shuffle = matches!(self.spec.partitioning, Partitioning::Shuffle { .. });
        if !is_shuffle || query.schema().fields().len() < FEWEST_PACKED_COLUMNS {
            return Ok((query, Vec::new()));
        }
        let typed = Arc::clone(optimize(self.state, &query, false)?.schema().inner());
        let (mut packed, mut values, mut shown) = (Vec::new(), Vec::new(), Vec::new());
        for (place, (field, column)) in typed.fields().iter().zip(columns(&query)).enumerate() {
            if can_pack(field.data_type()) {
                packed.push((place, without_views(field)));
                values.push(cast(column, field.data_type().clone()));
            } else {
                shown.push(column.alias(format!("{}:{place}", field.name())));
            }
        }
        if packed.len() < FEWEST_PACKED_COLUMNS {
            return Ok((query, Vec::new()));
        }
        shown.insert(0, pack_row(values).alias("$packed"));
        Ok((LogicalPlan::Projection(Projection::try_new(shown, Arc::new(query))?), packed))
    }

    /// Adds the column `$partition`, where the rows' values decide it. `drawn_seed` stands in for SEED.
    pub async fn numbered(&self, query: LogicalPlan, drawn_seed: u64) -> Result<LogicalPlan> {
        let n = self.spec.partitions;
        let schema = Arc::clone(query.schema().inner());
        if schema.fields().is_empty() {
            return plan_err!("the exchange's query has no columns");
        }
        let (rows, names) = with_unique_names(query)?;
        let key_list = |keys| {
            Result::<_>::Ok(list(key_places(keys, &schema)?.iter().map(|key| names[*key].as_str())))
        };
        // Before a LIMIT, an order only picks the rows.
        let is_sorted_whole = OrderKeys::of(&rows, "$order")?.is_some_and(|it| !it.is_still_sorted);
        let (rows, order) = without_order(rows, "$order")?;
        let all = list(names.iter().map(String::as_str));
        let by = |number: String| {
            format!(r#"SELECT {all}, {number} AS "$partition" FROM '$rows' {order}"#)
        };
        let sql = match &self.spec.partitioning {
            Partitioning::Hash(keys) => by(format!("partition_by_hash({n}, {})", key_list(keys)?)),
            Partitioning::Expression(value) => {
                self.check_expression(value, &rows).await?;
                by(format!("partition_by_value({n}, {value}\n)"))
            }
            Partitioning::Range(keys) => {
                let keys = key_list(keys)?;
                let counts = r#"SELECT "$key", count(*) AS copies FROM kept GROUP BY "$key""#;
                let partition = even_range(counts, "(SELECT count(*) FROM kept)", n);
                format!(
                    r#"WITH kept AS MATERIALIZED (SELECT *, sort_bytes({keys}) AS "$key" FROM '$rows')
                       SELECT {all}, {partition} AS "$partition" FROM kept {order}"#
                )
            }
            Partitioning::Shuffle { .. } if is_sorted_whole => {
                return plan_err!(
                    "SHUFFLE decides the order of the rows, so its query cannot have ORDER BY"
                );
            }
            Partitioning::Shuffle { seed } => shuffled(&all, seed.unwrap_or(drawn_seed), n),
            other => return internal_err!("{} does not go by values", other.name()),
        };
        self.plan(&sql, rows).await
    }

    async fn check_expression(&self, value: &str, rows: &LogicalPlan) -> Result<()> {
        let about = |why: &str| DataFusionError::Plan(format!("PARTITION BY ({value}): {why}"));
        let alone = self.plan(&format!("SELECT ({value}\n) FROM '$rows'"), rows.clone()).await;
        let alone =
            alone.map_err(|error| about(&error.find_root().message().replace("$rows.", "")))?;
        let kind = alone.schema().field(0).data_type();
        let mut below = alone.inputs();
        while let [LogicalPlan::Projection(_) | LogicalPlan::Window(_)] = below[..] {
            below = below[0].inputs();
        }
        if matches!(below[..], [LogicalPlan::Aggregate(_) | LogicalPlan::Unnest(_)]) {
            return Err(about("it must have one value for each row"));
        } else if !kind.is_integer() && !kind.is_null() {
            return Err(about(&format!("a partition is an integer, and this is {kind}")));
        }
        Ok(())
    }

    /// Boxed, or the crate that awaits it would compile the walk over sqlparser's syntax again.
    fn plan<'a>(&'a self, sql: &'a str, rows: LogicalPlan) -> BoxFuture<'a, Result<LogicalPlan>> {
        let planning = async move {
            let Statement::DataFusion(syntax) = parse(sql, self.state.config_options())? else {
                return internal_err!("an exchange's query is not a query");
            };
            let catalog =
                Catalog::new(self.state).with_path("$rows", Arc::new(ViewTable::new(rows, None)));
            plan_with(catalog, self.access, *syntax.0).await.map_err(without_position)
        };
        planning.boxed()
    }
}

/// Readers get no views, so making them would be wasted.
fn without_views(field: &Field) -> FieldRef {
    let kind = match field.data_type() {
        DataType::Utf8View => DataType::Utf8,
        DataType::BinaryView => DataType::Binary,
        other => other.clone(),
    };
    Arc::new(field.clone().with_data_type(kind))
}

/// Which of `n` even ranges a row's `$key` is in. `counts` has a lowest `$key` and the number of `copies` for each
/// run of keys that stays together.
fn even_range(counts: &str, all_rows: &str, n: usize) -> String {
    format!(
        r#"partition_by_range("$key", (
               SELECT array_agg(named_struct('lowest', lowest, 'part', part) ORDER BY part)
               FROM (
                   SELECT min("$key") AS lowest, part
                   FROM (
                       SELECT "$key", partition_by_position(
                           {n},
                           sum(copies) OVER (ORDER BY "$key" ROWS UNBOUNDED PRECEDING),
                           copies,
                           {all_rows}
                       ) AS part
                       FROM ({counts})
                   )
                   GROUP BY part
               )
           ))"#
    )
}

/// The rows in the order of their fingerprints, cut by position.
///
/// Equal rows must be mixed like any others, so each but the first gets a new fingerprint from its number. That,
/// and finding the cuts, take sorts. So both are done only for the few `suspects`: the rows whose fingerprints
/// begin like one that is repeated, and those in a slot of fingerprints that a cut goes through. All other
/// rows stay where they were read until their partition is known.
fn shuffled(columns: &str, seed: u64, n: usize) -> String {
    let may_repeat = r#"fingerprint_begins_in("$row", 20, (SELECT suspects FROM repeats))"#;
    // Few slots are quick to count. With many, few rows are in those that are cut.
    let slot_bits = (n.max(1).ilog2() + 11).min(16);
    let slot = format!(r#"fingerprint_bits("$key", {slot_bits})"#);
    let keys = format!(
        r#"SELECT "$row" AS "$key" FROM prints WHERE NOT {may_repeat} UNION ALL SELECT "$key" FROM numbered"#
    );
    let all_rows = "(SELECT count(*) FROM prints)";
    let counts = format!(
        r#"SELECT "$key", copies FROM slots WHERE NOT "$is_cut"
           UNION ALL
           SELECT "$key", 1 AS copies FROM ({keys})
           WHERE fingerprint_begins_in("$key", {slot_bits}, (SELECT bit_set_of(array_agg(slot)) FROM slots WHERE "$is_cut"))"#
    );
    format!(
        r#"WITH kept AS MATERIALIZED (SELECT {columns}, row_fingerprint('{seed}', {columns}) AS "$row" FROM '$rows'),
           prints AS MATERIALIZED (SELECT "$row" FROM kept),
           repeats AS MATERIALIZED (
               SELECT bit_set_of(array_agg(start)) AS suspects
               FROM (
                   SELECT DISTINCT fingerprint_bits("$row", 20) AS start
                   FROM (SELECT "$row", row_number() OVER (PARTITION BY "$row") AS "$copy" FROM prints)
                   WHERE "$copy" = 2
               )
           ),
           numbered AS MATERIALIZED (
               SELECT {columns}, CASE "$key" WHEN 1 THEN "$row" ELSE row_fingerprint('{seed}', "$row", "$key") END AS "$key"
               FROM (SELECT *, row_number() OVER (PARTITION BY "$row") AS "$key" FROM kept WHERE {may_repeat})
           ),
           slots AS MATERIALIZED (
               SELECT slot, "$key", copies,
                   partition_by_position({n}, so_far - copies + 1, 1, {all_rows})
                       <> partition_by_position({n}, so_far, 1, {all_rows}) AS "$is_cut"
               FROM (
                   SELECT *, sum(copies) OVER (ORDER BY slot ROWS UNBOUNDED PRECEDING) AS so_far
                   FROM (SELECT {slot} AS slot, min("$key") AS "$key", count(*) AS copies FROM ({keys}) GROUP BY 1)
               )
           )
           SELECT {columns}, {partition} AS "$partition"
           FROM (
               SELECT {columns}, "$row" AS "$key" FROM kept WHERE NOT {may_repeat}
               UNION ALL
               SELECT * FROM numbered
           )
           ORDER BY "$key""#,
        partition = even_range(&counts, all_rows, n),
    )
}

/// A table has no order. So the rows get their sort keys as columns named `prefix` and a number, and the
/// query over them gets the ORDER BY that this returns.
fn without_order(rows: LogicalPlan, prefix: &str) -> Result<(LogicalPlan, String)> {
    let Some(OrderKeys { rows, options, .. }) = OrderKeys::of(&rows, prefix)? else {
        return Ok((rows, String::new()));
    };
    let keys = options.iter().enumerate().map(|(place, options)| {
        let direction = if options.descending { "DESC" } else { "ASC" };
        let nulls = if options.nulls_first { "FIRST" } else { "LAST" };
        format!(r#""{prefix}{place}" {direction} NULLS {nulls}"#)
    });
    Ok((rows, format!("ORDER BY {}", keys.collect::<Vec<_>>().join(", "))))
}

/// A result may have two columns of one name, and a table may not. Nor may one have a name of this file's.
pub fn unique_names(schema: &Schema) -> Vec<String> {
    let mut seen = HashSet::new();
    let unique = |(place, field): (usize, &FieldRef)| {
        let name = field.name();
        let is_ours = OWN_NAMES.iter().any(|own| fold(name).starts_with(own));
        let is_free = !is_ours && !name.is_empty() && seen.insert(name.clone());
        if is_free { name.clone() } else { format!("{name}:{place}") }
    };
    schema.fields().iter().enumerate().map(unique).collect()
}

fn with_unique_names(query: LogicalPlan) -> Result<(LogicalPlan, Vec<String>)> {
    let names = unique_names(query.schema().as_arrow());
    let renamed = columns(&query).into_iter().zip(&names).map(|(column, name)| column.alias(name));
    let rows = Projection::try_new(renamed.collect(), Arc::new(query))?;
    Ok((LogicalPlan::Projection(rows), names))
}

/// Where `schema` has each of an exchange's key columns.
pub fn key_places(keys: &[String], schema: &Schema) -> Result<Vec<usize>> {
    let columns: Vec<_> = schema.fields().iter().map(|field| field.name().as_str()).collect();
    keys.iter()
        .map(|key| Ok(schema.index_of(resolve_name("key column", key, &columns)?)?))
        .collect()
}

fn list<'a>(names: impl Iterator<Item = &'a str>) -> String {
    names.map(quoted).collect::<Vec<_>>().join(", ")
}

fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// A line and a column would be those of SQL that the user never saw.
fn without_position(error: DataFusionError) -> DataFusionError {
    match error.find_root().message().split_once(" at Line: ") {
        Some((cause, _)) => DataFusionError::Plan(cause.to_owned()),
        None => error,
    }
}

//! The tables that one statement sees: those of the catalog as their files are now, and paths.
//!
//! Listing files takes I/O, and binding and planning cannot wait. So [`Catalog::load`] first opens
//! every table that the statement names, and the statement then sees those files and no others.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::catalog::{TableFunctionArgs, TableProvider};
use datafusion::common::{
    DataFusionError, ResolvedTableReference, Result, TableReference, plan_datafusion_err, plan_err,
};
use datafusion::execution::SessionState;
use datafusion::logical_expr::lit;
use datafusion::sql::sqlparser::ast::{
    FunctionArg, Ident, ObjectName, ObjectNamePart, Statement, TableFactor,
};
use flightx_tables::Access;
use flightx_tables::names::{find, fold, nearest, not_found};
use flightx_tables::{FileTable, ReadAs};
use flightx_tables::{parquet_stem, text_format};
use futures::FutureExt;

use super::idents::{Names, error_at, respell};
use super::readers::{Call, text_of};
use crate::syntax::{select_all, table_factor};
use crate::walk::{Pass, walk};

type Loaded = Result<Arc<dyn TableProvider>, Arc<DataFusionError>>;
/// Gives the type that SQL means by a name.
type TypeNamed = fn(&Catalog, &str) -> Result<DataType>;

pub(crate) struct Catalog<'a> {
    pub state: &'a SessionState,
    /// A failure waits here until the table is used: the name may turn out to be a CTE's.
    loaded: HashMap<ResolvedTableReference, Loaded>,
    calls: HashMap<String, Call>,
}

/// What a table's name refers to.
pub(super) enum Found {
    Table(TableReference),
    Path(String),
    /// With the error for a statement that needs it.
    Nothing(DataFusionError),
}

impl<'a> Catalog<'a> {
    pub fn new(state: &'a SessionState) -> Self {
        Self { state, loaded: HashMap::new(), calls: HashMap::new() }
    }

    /// Has `'path'` stand for `table`.
    pub fn with_path(mut self, path: &str, table: Arc<dyn TableProvider>) -> Self {
        self.loaded.insert(self.resolve(TableReference::bare(path)), Ok(table));
        self
    }

    /// The columns of a call of a table function, if its arguments are plain texts and suit it.
    pub(super) fn function_columns(
        &self,
        name: &ObjectName,
        args: &[FunctionArg],
    ) -> Option<Names> {
        let function = self.state.table_functions().get(fold(&name.to_string()).as_str())?;
        let args: Vec<_> = args.iter().map(|arg| text_of(arg).map(lit)).collect::<Option<_>>()?;
        let args = TableFunctionArgs::new(&args, self.state);
        let schema = function.create_table_provider_with_args(args).ok()?.schema();
        Some(schema.fields().iter().map(|field| field.name().clone()).collect())
    }

    pub fn resolve(&self, name: TableReference) -> ResolvedTableReference {
        let defaults = &self.state.config_options().catalog;
        name.resolve(&defaults.default_catalog, &defaults.default_schema)
    }

    /// Lists the files of every table that `statement` reads.
    pub async fn load(
        &mut self,
        access: &Access,
        statement: &mut Statement,
        type_named: TypeNamed,
    ) -> Result<()> {
        let mut relations = Relations::default();
        walk(statement, &mut relations)?;
        self.calls = relations.calls;
        for mut name in relations.names {
            let (reference, path) = match self.find(&mut name) {
                Ok(Found::Table(reference)) => (reference, None),
                Ok(Found::Path(path)) => (TableReference::bare(path.as_str()), Some(path)),
                Ok(Found::Nothing(_)) | Err(_) => continue,
            };
            let key = self.resolve(reference.clone());
            if self.loaded.contains_key(&key) {
                continue;
            }
            let table = match path {
                Some(path) => {
                    let call = self.calls.get(&path);
                    let read_as = call.map_or(Ok(ReadAs::Found), |call| {
                        call.read_as(|name| type_named(self, name))
                    })?;
                    FileTable::of_path(self.state, access, self.path_of(&path), read_as).await
                }
                None => match self.table(reference)?.downcast_ref::<FileTable>() {
                    Some(table) => table.pinned(self.state).await,
                    None => continue,
                },
            };
            let table = table.map(|table| Arc::new(table) as _).map_err(Arc::new);
            self.loaded.insert(key, table);
        }
        if let Statement::ExplainTable { describe_alias, table_name, .. } = statement
            && let Found::Path(_) = self.find(table_name)?
        {
            // DESCRIBE of a table reads the catalog, which a path is not in.
            let query = select_all(table_factor(table_name.clone()))?;
            *statement = Statement::Explain {
                describe_alias: *describe_alias,
                analyze: false,
                verbose: false,
                query_plan: false,
                estimate: false,
                statement: Box::new(Statement::Query(query)),
                format: None,
                options: None,
            };
        }
        Ok(())
    }

    /// The path itself, for one that [`Self::find`] has found.
    pub(super) fn path_of<'s>(&'s self, found: &'s str) -> &'s str {
        self.calls.get(found).map_or(found, |call| &call.path)
    }

    /// Whether `name` is that of a table which a new one may replace unasked.
    pub fn gives_way(&self, name: &TableReference) -> bool {
        let schema = self.state.schema_for_ref(name.clone()).ok();
        let table = schema.and_then(|schema| schema.table(name.table()).now_or_never()?.ok()?);
        table.is_some_and(|table| {
            table.downcast_ref::<FileTable>().is_some_and(|table| table.gives_way)
        })
    }

    /// The table of exactly this name.
    pub fn table(&self, name: TableReference) -> Result<Arc<dyn TableProvider>> {
        if let Some(loaded) = self.loaded.get(&self.resolve(name.clone())) {
            return loaded.clone().map_err(DataFusionError::Shared);
        }
        let schema = self.state.schema_for_ref(name.clone())?;
        // Every catalog here is in memory, and answers at once.
        let table = schema.table(name.table()).now_or_never().transpose()?;
        table.flatten().ok_or_else(|| plan_datafusion_err!("table '{name}' not found"))
    }

    /// Looks `name` up, and gives each part that exists the catalog's spelling.
    pub(super) fn find(&self, name: &mut ObjectName) -> Result<Found> {
        let shown = name.to_string();
        let parts = name.0.iter_mut().map(|part| match part {
            ObjectNamePart::Identifier(ident) => Some(ident),
            ObjectNamePart::Function(_) => None,
        });
        let mut parts: Vec<&mut Ident> = parts.collect::<Option<_>>().unwrap_or_default();
        let (Some(table), ..3) = (parts.pop(), parts.len()) else {
            return plan_err!("{shown} is not a valid table name");
        };
        let schema = parts.pop();
        let catalog = parts.pop();

        let catalogs = self.state.catalog_list();
        let mut catalog_name = self.state.config_options().catalog.default_catalog.clone();
        let has_catalog = catalog.is_some();
        if let Some(catalog) = catalog {
            if let Some(missing) = choose("catalog", catalog, &catalogs.catalog_names())? {
                return Ok(Found::Nothing(missing));
            }
            catalog_name.clone_from(&catalog.value);
        }
        let mut schema_name = None;
        if let Some(schema) = schema {
            let known = catalogs.catalog(&catalog_name);
            let mut known = known.map(|c| c.schema_names()).unwrap_or_default();
            known.push("information_schema".to_owned());
            if let Some(missing) = choose("schema", schema, &known)? {
                return Ok(Found::Nothing(missing));
            }
            schema_name = Some(schema.value.as_str());
        }
        let reference = |table: &str| match schema_name {
            None => TableReference::bare(table),
            Some(schema) if has_catalog => TableReference::full(&*catalog_name, schema, table),
            Some(schema) => TableReference::partial(schema, table),
        };

        let tables = self.state.schema_for_ref(reference(&table.value)).ok();
        let known = match tables {
            // The information schema's own test ignores case.
            Some(tables) if schema_name.is_none() && tables.table_exist(&table.value) => {
                vec![table.value.clone()]
            }
            Some(tables) => tables.table_names(),
            None => Vec::new(),
        };
        Ok(match choose("table", table, &known)? {
            None => Found::Table(reference(&table.value)),
            Some(_) if schema_name.is_none() && is_path(table) => Found::Path(table.value.clone()),
            Some(missing) => Found::Nothing(missing),
        })
    }
}

/// Respells `ident` as one of `known`, or returns the error for its absence.
fn choose(what: &str, ident: &mut Ident, known: &[String]) -> Result<Option<DataFusionError>> {
    let known = known.iter().map(String::as_str);
    match find(what, &ident.value, known.clone()).map_err(|m| error_at(&m, ident))? {
        Some(name) => {
            respell(ident, name);
            Ok(None)
        }
        None => {
            let message = not_found(what, &ident.value, nearest(&ident.value, known));
            Ok(Some(error_at(&message, ident)))
        }
    }
}

fn is_path(ident: &Ident) -> bool {
    let text = &ident.value;
    let looks_it =
        text.contains('/') || parquet_stem(text).is_some() || text_format(text).is_some();
    ident.quote_style == Some('\'') || (ident.quote_style.is_some() && looks_it)
}

/// Collects the names of tables. A call such as `read_csv('path')` becomes a name too, which is its own text.
#[derive(Default)]
struct Relations {
    names: Vec<ObjectName>,
    calls: HashMap<String, Call>,
}

impl Pass for Relations {
    fn table_name(&mut self, name: &mut ObjectName) {
        self.names.push(name.clone());
    }

    fn enter_table_factor(&mut self, factor: &mut TableFactor) -> Result<()> {
        let TableFactor::Table { name, args, .. } = factor else { return Ok(()) };
        let Some(given) = args else { return Ok(()) };
        let function = fold(&name.to_string());
        if let Some(call) = Call::of(&function, &given.args)? {
            let each: Vec<_> = given.args.iter().map(ToString::to_string).collect();
            let text = format!("{function}({})", each.join(", "));
            *name = ObjectName::from(vec![Ident::with_quote('\'', &text)]);
            *args = None;
            self.calls.insert(text, call);
        }
        Ok(())
    }
}

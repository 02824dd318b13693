//! What DataFusion's SQL planner may ask about: a statement's tables and the session's functions.
//!
//! It offers no file formats, so nothing planned through it can become DataFusion's own COPY.

use std::sync::Arc;

use arrow::datatypes::{DataType, SchemaRef};
use datafusion::catalog::TableFunctionArgs;
use datafusion::common::config::ConfigOptions;
use datafusion::common::{DFSchema, Result, TableReference};
use datafusion::datasource::cte_worktable::CteWorkTable;
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::planner::{
    ContextProvider, ExprPlanner, RelationPlanner, TypePlanner,
};
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::{
    AggregateUDF, Expr, HigherOrderUDF, ScalarUDF, TableSource, WindowUDF,
};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use datafusion::sql::planner::SqlToRel;
use datafusion::sql::sqlparser::ast::ColumnDef;
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;
use flightx_tables::names::resolve_name;

use super::binder::Naming;
use super::casts::NamedCasts;
use super::catalog::Catalog;
use super::planners::{Renamer, StructFields};
use crate::dependencies::TrueDependencies;
use flightx_functions::{ZonedTypes, check_all};

pub(crate) struct Provider<'a> {
    catalog: &'a Catalog<'a>,
    struct_fields: Arc<StructFields>,
    expr_planners: Vec<Arc<dyn ExprPlanner>>,
    relation_planners: Vec<Arc<dyn RelationPlanner>>,
}

impl<'a> Provider<'a> {
    pub fn new(catalog: &'a Catalog<'a>, naming: Naming) -> Self {
        let state = catalog.state;
        let struct_fields = Arc::new(StructFields::new(state.expr_planners()));
        let mut expr_planners: Vec<Arc<dyn ExprPlanner>> = vec![Arc::clone(&struct_fields) as _];
        if naming == Naming::Hidden {
            expr_planners.push(Arc::new(NamedCasts));
        }
        expr_planners.extend_from_slice(state.expr_planners());
        let mut relation_planners: Vec<Arc<dyn RelationPlanner>> =
            vec![Arc::new(TrueDependencies::default()), Arc::new(Renamer)];
        relation_planners.extend_from_slice(state.relation_planners());
        Self { catalog, struct_fields, expr_planners, relation_planners }
    }

    /// The struct field that could not be resolved, and why.
    pub fn take_field_error(&self) -> Option<(String, String)> {
        self.struct_fields.error.lock().take()
    }
}

pub(crate) fn type_named(catalog: &Catalog, name: &str) -> Result<DataType> {
    let mut parser = Parser::new(&GenericDialect).try_with_sql(name)?;
    let column = ColumnDef {
        name: "column".into(),
        data_type: parser.parse_data_type()?,
        options: Vec::new(),
    };
    parser.expect_token(&Token::EOF)?;
    let schema =
        SqlToRel::new(&Provider::new(catalog, Naming::AsWritten)).build_schema(vec![column])?;
    Ok(schema.field(0).data_type().clone())
}

impl ContextProvider for Provider<'_> {
    fn get_table_source(&self, name: TableReference) -> Result<Arc<dyn TableSource>> {
        self.catalog.table(name).map(provider_as_source)
    }

    fn get_table_function_source(
        &self,
        name: &str,
        args: Vec<Expr>,
    ) -> Result<Arc<dyn TableSource>> {
        let state = self.catalog.state;
        let functions = state.table_functions();
        let known: Vec<_> = functions.keys().map(String::as_str).collect();
        let function = &functions[resolve_name("table function", name.trim_matches('"'), &known)?];
        let context = SimplifyContext::builder()
            .with_config_options(Arc::clone(state.config_options()))
            .with_query_execution_start_time(state.execution_props().query_execution_start_time);
        let simplifier = ExprSimplifier::new(context.build());
        let no_columns = DFSchema::empty();
        let constant = |arg| {
            let coerced = simplifier.coerce(arg, &no_columns)?;
            simplifier.simplify(check_all(coerced, &no_columns)?)
        };
        let args = args.into_iter().map(constant).collect::<Result<Vec<_>>>()?;
        let table = function.create_table_provider_with_args(TableFunctionArgs::new(&args, state));
        table.map(provider_as_source)
    }

    fn create_cte_work_table(&self, name: &str, schema: SchemaRef) -> Result<Arc<dyn TableSource>> {
        Ok(provider_as_source(Arc::new(CteWorkTable::new(name, schema))))
    }

    fn get_expr_planners(&self) -> &[Arc<dyn ExprPlanner>] {
        &self.expr_planners
    }

    fn get_relation_planners(&self) -> &[Arc<dyn RelationPlanner>] {
        &self.relation_planners
    }

    fn get_type_planner(&self) -> Option<Arc<dyn TypePlanner>> {
        Some(Arc::new(ZonedTypes::new(self.options())))
    }

    fn get_function_meta(&self, name: &str) -> Option<Arc<ScalarUDF>> {
        self.catalog.state.scalar_functions().get(name).cloned()
    }

    fn get_higher_order_meta(&self, name: &str) -> Option<Arc<HigherOrderUDF>> {
        self.catalog.state.higher_order_functions().get(name).cloned()
    }

    fn get_aggregate_meta(&self, name: &str) -> Option<Arc<AggregateUDF>> {
        self.catalog.state.aggregate_functions().get(name).cloned()
    }

    fn get_window_meta(&self, name: &str) -> Option<Arc<WindowUDF>> {
        self.catalog.state.window_functions().get(name).cloned()
    }

    fn get_variable_type(&self, _: &[String]) -> Option<DataType> {
        None
    }

    fn options(&self) -> &ConfigOptions {
        self.catalog.state.config_options()
    }

    fn udf_names(&self) -> Vec<String> {
        self.catalog.state.scalar_functions().keys().cloned().collect()
    }

    fn higher_order_function_names(&self) -> Vec<String> {
        let functions = self.catalog.state.higher_order_functions();
        functions.keys().cloned().collect()
    }

    fn udaf_names(&self) -> Vec<String> {
        self.catalog.state.aggregate_functions().keys().cloned().collect()
    }

    fn udwf_names(&self) -> Vec<String> {
        self.catalog.state.window_functions().keys().cloned().collect()
    }
}

//! Binds the statements around queries: those that create, drop, describe and change tables.
//!
//! This is where binding starts. It respells the statement's own table, and leaves its query to `query`.

use datafusion::common::{Result, TableReference};
use datafusion::sql::sqlparser::ast::{
    AssignmentTarget, ObjectName, ObjectType, Statement, TableObject,
};

use super::binder::Binder;
use super::catalog::Found;
use super::idents::{Names, choose, idents, keep_spelling};
use super::scope::Relation;

impl Binder<'_> {
    pub fn statement(&mut self, statement: &mut Statement) -> Result<()> {
        match statement {
            Statement::Query(query) => drop(self.query(query)?),
            Statement::Explain { statement, .. } | Statement::Prepare { statement, .. } => {
                self.statement(statement)?;
            }
            Statement::CreateView(view) => {
                self.new_table(&mut view.name)?;
                let columns = view.columns.iter_mut();
                columns.for_each(|column| keep_spelling(&mut column.name));
                self.query(&mut view.query)?;
            }
            Statement::CreateTable(table) => {
                self.new_table(&mut table.name)?;
                self.expressions(&mut table.query)?;
                let columns = table.columns.iter_mut().map(|column| {
                    keep_spelling(&mut column.name);
                    column.name.value.clone()
                });
                self.scope().relations = vec![Relation::new(Vec::new(), columns.collect())];
                self.expressions(&mut table.constraints)?;
            }
            Statement::Drop {
                object_type: kind @ (ObjectType::Table | ObjectType::View),
                if_exists,
                names,
                ..
            } => {
                for name in names {
                    match self.catalog.find(name)? {
                        Found::Nothing(error) if !*if_exists => return Err(error),
                        Found::Table(table) if self.is_declared_table(table.clone()) => {
                            *kind = ObjectType::View
                        }
                        _ => {}
                    }
                }
            }
            Statement::ExplainTable { table_name: name, .. }
            | Statement::ShowCreate { obj_name: name, .. } => drop(self.existing_table(name)?),
            Statement::ShowColumns { show_options, .. } => {
                let table = show_options.show_in.as_mut();
                if let Some(name) = table.and_then(|table| table.parent_name.as_mut()) {
                    self.existing_table(name)?;
                }
            }
            Statement::Truncate(truncate) => {
                for table in &mut truncate.table_names {
                    self.existing_table(&mut table.name)?;
                }
            }
            Statement::Insert(insert) => {
                if let TableObject::TableName(name) = &mut insert.table {
                    let columns = self.existing_table(name)?;
                    for column in insert.columns.iter_mut().flat_map(idents) {
                        self.doubts.push(column.clone());
                        choose(column, columns.iter().map(String::as_str))?;
                    }
                }
                self.expressions(&mut insert.source)?;
            }
            Statement::Update(update) => {
                self.joined(&mut update.table)?;
                for assignment in &mut update.assignments {
                    if let AssignmentTarget::ColumnName(name) = &mut assignment.target
                        && let Some(column) = idents(name).next_back()
                    {
                        choose(column, self.scope().all_columns())?;
                    }
                }
                self.expressions(&mut update.from)?;
                self.expressions(&mut update.assignments)?;
                self.expressions(&mut update.selection)?;
            }
            // The value of a setting may be a bare word.
            Statement::Set(_) => {}
            other => self.expressions(other)?,
        }
        Ok(())
    }

    /// A new table keeps the spelling that it is given, unless it exists already in another.
    pub fn new_table(&self, name: &mut ObjectName) -> Result<()> {
        self.catalog.find(name)?;
        idents(name).rev().take(1).for_each(keep_spelling);
        Ok(())
    }

    /// CREATE EXTERNAL TABLE with a list of columns makes a view, which DROP TABLE must find too.
    fn is_declared_table(&self, name: TableReference) -> bool {
        let table = self.catalog.table(name);
        table.is_ok_and(|table| {
            table.get_table_definition().is_some_and(|sql| sql.starts_with("CREATE EXTERNAL"))
        })
    }

    fn existing_table(&self, name: &mut ObjectName) -> Result<Names> {
        match self.catalog.find(name)? {
            Found::Table(reference) => {
                let schema = self.catalog.table(reference)?.schema();
                Ok(schema.fields().iter().map(|f| f.name().clone()).collect())
            }
            Found::Path(path) => datafusion::common::plan_err!(
                "'{path}' is a path, and this statement needs the name of a table"
            ),
            Found::Nothing(error) => Err(error),
        }
    }
}

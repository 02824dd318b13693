//! The tables and views that belong to one SQL session.
//!
//! They lie over the server's catalog, in the same schemas, and hide its tables of the same names. A session
//! sees both layers. A statement that creates something is given only the layer where that belongs.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::{
    CatalogProvider, CatalogProviderList, MemorySchemaProvider, SchemaProvider, TableProvider,
};
use datafusion::common::Result;
use futures::FutureExt;
use parking_lot::Mutex;

/// By catalog and schema.
#[derive(Debug, Default)]
pub(super) struct TemporaryTables(Mutex<HashMap<(String, String), Arc<MemorySchemaProvider>>>);

impl TemporaryTables {
    pub fn clear(&self) {
        self.0.lock().clear();
    }

    pub fn all(&self) -> Vec<(String, Arc<dyn TableProvider>)> {
        let mut all = Vec::new();
        for schema in self.0.lock().values() {
            let table =
                |name: String| Some((name.clone(), schema.table(&name).now_or_never()?.ok()??));
            all.extend(schema.table_names().into_iter().filter_map(table));
        }
        all
    }
}

#[derive(Clone, Debug)]
pub(super) struct Layers {
    pub shared: Arc<dyn CatalogProviderList>,
    pub temporary: Arc<TemporaryTables>,
    pub shows_shared_tables: bool,
}

#[derive(Debug)]
struct LayeredCatalog {
    name: String,
    shared: Arc<dyn CatalogProvider>,
    layers: Layers,
}

#[derive(Debug)]
struct LayeredSchema {
    shared: Arc<dyn SchemaProvider>,
    temporary: Arc<dyn SchemaProvider>,
}

impl CatalogProviderList for Layers {
    fn register_catalog(
        &self,
        name: String,
        catalog: Arc<dyn CatalogProvider>,
    ) -> Option<Arc<dyn CatalogProvider>> {
        self.shared.register_catalog(name, catalog)
    }

    fn deregister_catalog(
        &self,
        name: &str,
        cascade: bool,
    ) -> Result<Option<Arc<dyn CatalogProvider>>> {
        self.shared.deregister_catalog(name, cascade)
    }

    fn catalog_names(&self) -> Vec<String> {
        self.shared.catalog_names()
    }

    fn catalog(&self, name: &str) -> Option<Arc<dyn CatalogProvider>> {
        Some(Arc::new(LayeredCatalog {
            name: name.to_owned(),
            shared: self.shared.catalog(name)?,
            layers: self.clone(),
        }))
    }
}

impl CatalogProvider for LayeredCatalog {
    fn schema_names(&self) -> Vec<String> {
        self.shared.schema_names()
    }

    fn schema(&self, name: &str) -> Option<Arc<dyn SchemaProvider>> {
        let shared = self.shared.schema(name)?;
        let key = (self.name.clone(), name.to_owned());
        let temporary = Arc::clone(self.layers.temporary.0.lock().entry(key).or_default());
        Some(if self.layers.shows_shared_tables {
            Arc::new(LayeredSchema { shared, temporary })
        } else {
            temporary
        })
    }

    fn register_schema(
        &self,
        name: &str,
        schema: Arc<dyn SchemaProvider>,
    ) -> Result<Option<Arc<dyn SchemaProvider>>> {
        self.shared.register_schema(name, schema)
    }

    fn deregister_schema(
        &self,
        name: &str,
        cascade: bool,
    ) -> Result<Option<Arc<dyn SchemaProvider>>> {
        let dropped = self.shared.deregister_schema(name, cascade)?;
        self.layers.temporary.0.lock().remove(&(self.name.clone(), name.to_owned()));
        Ok(dropped)
    }
}

impl LayeredSchema {
    fn layer_of(&self, table: &str) -> &dyn SchemaProvider {
        if self.temporary.table_exist(table) { &*self.temporary } else { &*self.shared }
    }
}

#[async_trait]
impl SchemaProvider for LayeredSchema {
    fn table_names(&self) -> Vec<String> {
        let shared =
            self.shared.table_names().into_iter().filter(|name| !self.temporary.table_exist(name));
        shared.chain(self.temporary.table_names()).collect()
    }

    async fn table(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        self.layer_of(name).table(name).await
    }

    fn deregister_table(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        self.layer_of(name).deregister_table(name)
    }

    fn table_exist(&self, name: &str) -> bool {
        self.layer_of(name).table_exist(name)
    }
}

//! The object stores of a node. Their errors name the path and never a credential.
//!
//! This is the registry that DataFusion asks. It sets a bucket up when that is first named, with the
//! settings that `s3` finds.

use std::collections::HashMap;
use std::fmt::{self, Debug, Display, Formatter};
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use datafusion::common::{DataFusionError, Result, plan_datafusion_err};
use datafusion::execution::object_store::ObjectStoreRegistry;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use object_store::client::HttpError;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, GetResultPayload, ListResult, MultipartUpload,
    ObjectMeta, ObjectStore, PutMultipartOptions, PutOptions, PutPayload, PutResult, RenameOptions,
    Result as StoreResult,
};
use parking_lot::Mutex;
use url::Url;

use crate::outage::{Outage, causes, outage_behind};
use crate::s3;

/// The local file system, and S3 buckets that are set up when first used.
pub fn object_stores() -> Arc<dyn ObjectStoreRegistry> {
    Arc::new(Registry::default())
}

#[derive(Debug, Default)]
struct Registry {
    stores: Mutex<HashMap<String, Arc<dyn ObjectStore>>>,
}

fn origin(url: &Url) -> String {
    format!("{}://{}", url.scheme(), url.host_str().unwrap_or(""))
}

impl ObjectStoreRegistry for Registry {
    fn register_store(
        &self,
        url: &Url,
        store: Arc<dyn ObjectStore>,
    ) -> Option<Arc<dyn ObjectStore>> {
        self.stores.lock().insert(origin(url), store)
    }

    fn get_store(&self, url: &Url) -> Result<Arc<dyn ObjectStore>> {
        let origin = origin(url);
        if let Some(store) = self.stores.lock().get(&origin) {
            return Ok(Arc::clone(store));
        }
        let store = match (url.scheme(), url.host_str()) {
            ("file", _) => Named { inner: Box::new(LocalFileSystem::new()), prefix: "/".into() },
            ("s3", Some(bucket)) => {
                let built = s3::builder(bucket, &s3::environment())?.build();
                let inner = built.map_err(|error| {
                    plan_datafusion_err!("cannot set up '{origin}': {}", scrub(&error))
                })?;
                Named { inner: Box::new(inner), prefix: format!("{origin}/").into() }
            }
            (scheme, _) => return Err(unknown_scheme(scheme)),
        };
        let mut stores = self.stores.lock();
        Ok(Arc::clone(stores.entry(origin).or_insert(Arc::new(store))))
    }
}

pub(crate) fn unknown_scheme(scheme: &str) -> DataFusionError {
    plan_datafusion_err!("flightx reads local paths and s3:// URLs, not {scheme}://")
}

/// An error's text with the body of S3's reply cut down to its code. The rest of a refusal repeats
/// the request, with the access key and the session token.
pub(crate) fn scrub(error: &dyn Display) -> String {
    let text = error.to_string();
    let body = ["<?xml", "<Error"].iter().filter_map(|tag| text.find(tag));
    let Some((head, body)) = body.min().map(|at| text.split_at(at)) else {
        return text;
    };
    let code = body.split_once("<Code>").map_or("", |(_, rest)| rest);
    format!("{head}{}", code.split('<').next().unwrap_or(""))
}

/// Whether a request failed for want of an answer, or with one that asks to try later. The library keeps
/// the status to itself, but for its message.
fn is_outage(error: &(dyn std::error::Error + 'static)) -> bool {
    let text = error.to_string();
    let status = text.split_once("non-2xx status code: ").map(|(_, status)| status);
    status.is_some_and(|status| {
        ["5", "429", "408"].iter().any(|code| status.starts_with(code))
            && !status.starts_with("501")
    }) || text.contains("Server returned error response")
        || outage_behind(error).is_some()
        || causes(error).any(|cause| cause.is::<HttpError>())
}

/// Passes every call on, and rewrites the errors.
struct Named {
    inner: Box<dyn ObjectStore>,
    prefix: Arc<str>,
}

impl Named {
    fn explain(&self, verb: &'static str, path: Option<&Path>) -> impl Fn(Error) -> Error + use<> {
        let prefix = Arc::clone(&self.prefix);
        let path = path.cloned().unwrap_or_default();
        move |error| {
            let path = format!("{prefix}{}", s3::real_key(path.as_ref()));
            let source = scrub(&error).into();
            match error {
                Error::NotFound { .. } => Error::NotFound { path, source },
                Error::Precondition { .. } => Error::Precondition { path, source },
                Error::PermissionDenied { .. } => Error::PermissionDenied { path, source },
                _ if is_outage(&error) => {
                    let message =
                        format!("the store is unavailable: cannot {verb} '{path}': {source}");
                    Error::Generic { store: "storage", source: Box::new(Outage(message)) }
                }
                _ => Error::Generic {
                    store: "storage",
                    source: format!("cannot {verb} '{path}': {source}").into(),
                },
            }
        }
    }
}

impl Display for Named {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(&self.prefix)
    }
}

impl Debug for Named {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        Display::fmt(self, f)
    }
}

#[async_trait]
impl ObjectStore for Named {
    async fn put_opts(
        &self,
        path: &Path,
        payload: PutPayload,
        options: PutOptions,
    ) -> StoreResult<PutResult> {
        let result = self.inner.put_opts(path, payload, options).await;
        result.map_err(self.explain("write", Some(path)))
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        options: PutMultipartOptions,
    ) -> StoreResult<Box<dyn MultipartUpload>> {
        let result = self.inner.put_multipart_opts(path, options).await;
        result.map_err(self.explain("write", Some(path)))
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> StoreResult<GetResult> {
        let result = self.inner.get_opts(path, options).await;
        let mut result = result.map_err(self.explain("read", Some(path)))?;
        if let GetResultPayload::Stream(pieces) = result.payload {
            result.payload =
                GetResultPayload::Stream(pieces.map_err(self.explain("read", Some(path))).boxed());
        }
        Ok(result)
    }

    async fn get_ranges(&self, path: &Path, ranges: &[Range<u64>]) -> StoreResult<Vec<Bytes>> {
        let result = self.inner.get_ranges(path, ranges).await;
        result.map_err(self.explain("read", Some(path)))
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, StoreResult<Path>>,
    ) -> BoxStream<'static, StoreResult<Path>> {
        let explain = self.explain("delete from", None);
        self.inner.delete_stream(paths).map_err(explain).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, StoreResult<ObjectMeta>> {
        let explain = self.explain("list", prefix);
        self.inner.list(prefix).map_err(explain).boxed()
    }

    fn list_with_offset(
        &self,
        prefix: Option<&Path>,
        offset: &Path,
    ) -> BoxStream<'static, StoreResult<ObjectMeta>> {
        let explain = self.explain("list", prefix);
        self.inner.list_with_offset(prefix, offset).map_err(explain).boxed()
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> StoreResult<ListResult> {
        let result = self.inner.list_with_delimiter(prefix).await;
        result.map_err(self.explain("list", prefix))
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> StoreResult<()> {
        let result = self.inner.copy_opts(from, to, options).await;
        result.map_err(self.explain("copy", Some(from)))
    }

    async fn rename_opts(&self, from: &Path, to: &Path, options: RenameOptions) -> StoreResult<()> {
        let result = self.inner.rename_opts(from, to, options).await;
        result.map_err(self.explain("move", Some(from)))
    }
}

//! Sends the requests of one bucket's client, each time that the client tries one.
//!
//! The client signs a request once, for the region that it was given. If the bucket names another region, the
//! keys have been renewed, or the object has an odd key, the request is changed and signed again here.

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use http::header::AUTHORIZATION;
use http::{Method, StatusCode};
use object_store::ClientOptions;
use object_store::aws::{AwsAuthorizer, AwsCredential, AwsCredentialProvider};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
    ReqwestConnector,
};
use parking_lot::Mutex;

use super::keys::ProfileKeys;
use super::odd_keys::{real_key, with_stand_ins};
use crate::outage::Outage;

/// An endpoint that has never taken a connection is more likely mistyped than down.
const PATIENCE_WITH_STRANGERS: Duration = Duration::from_secs(5);
/// Nothing comes back during an upload. One that is slower than this counts as silent.
const SLOWEST_UPLOAD_BYTES_PER_SECOND: f64 = 50e3;

#[derive(Clone, Debug)]
pub(super) struct Connector(Arc<Bucket>);

#[derive(Debug)]
struct Bucket {
    given_region: String,
    region: Mutex<String>,
    keys: Option<AwsCredentialProvider>,
    profile_keys: Option<Arc<ProfileKeys>>,
    silence: Duration,
    contact: Mutex<Contact>,
}

#[derive(Debug)]
enum Contact {
    Untried,
    /// Since when connecting has failed, and when it last did.
    Failing {
        since: Instant,
        last: Instant,
    },
    Made,
}

impl Connector {
    pub fn new(
        region: &str,
        keys: Option<AwsCredentialProvider>,
        profile_keys: Option<Arc<ProfileKeys>>,
        patience: Duration,
    ) -> Self {
        let (given_region, region) = (region.to_owned(), Mutex::new(region.to_owned()));
        Self(Arc::new(Bucket {
            given_region,
            region,
            keys,
            profile_keys,
            silence: patience / 3,
            contact: Mutex::new(Contact::Untried),
        }))
    }
}

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let library = ReqwestConnector::default();
        Ok(HttpClient::new(Transport {
            reads: library.connect(&options.clone().with_read_timeout(self.0.silence))?,
            writes: library.connect(options)?,
            bucket: Arc::clone(&self.0),
        }))
    }
}

#[derive(Debug)]
struct Transport {
    reads: HttpClient,
    writes: HttpClient,
    bucket: Arc<Bucket>,
}

pub(super) fn is_region(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
}

fn final_error(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> HttpError {
    HttpError::new_boxed(HttpErrorKind::Unknown, cause.into())
}

#[async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let (mut may_move, mut may_renew) = (true, true);
        let response = loop {
            let keys = match self
                .bucket
                .keys
                .as_ref()
                .filter(|_| request.headers().contains_key(AUTHORIZATION))
            {
                Some(keys) => Some(keys.get_credential().await.map_err(final_error)?),
                None => None,
            };
            let region = self.bucket.region.lock().clone();
            let response = self
                .send(self.bucket.addressed(request.clone(), &region, keys.as_deref())?)
                .await?;
            let named =
                response.headers().get("x-amz-bucket-region").and_then(|it| it.to_str().ok());
            let named = named.filter(|named| {
                !response.status().is_success() && *named != region && is_region(named)
            });
            let is_refusal =
                [StatusCode::BAD_REQUEST, StatusCode::FORBIDDEN].contains(&response.status());
            if let Some(named) = named.filter(|_| std::mem::take(&mut may_move)) {
                *self.bucket.region.lock() = named.to_owned();
            } else if let (Some(profile), Some(keys), true) =
                (&self.bucket.profile_keys, &keys, is_refusal && may_renew)
                && profile.renew(keys).await
            {
                may_renew = false;
            } else {
                break response;
            }
        };
        if !request.uri().query().is_some_and(|query| query.contains("list-type=2")) {
            return Ok(response);
        }
        // Read here, a page that is cut off is asked for again.
        let (head, page) = response.into_parts();
        let page = page.bytes().await.map_err(interrupted)?;
        Ok(HttpResponse::from_parts(head, with_stand_ins(&String::from_utf8_lossy(&page)).into()))
    }
}

fn interrupted(cause: HttpError) -> HttpError {
    HttpError::new(HttpErrorKind::Interrupted, cause)
}

impl Transport {
    async fn send(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let outcome = match *request.method() {
            Method::GET | Method::HEAD => self.reads.execute(request).await,
            _ => self.write(request).await,
        };
        let mut contact = self.bucket.contact.lock();
        let now = Instant::now();
        match (&*contact, outcome) {
            (Contact::Untried | Contact::Failing { .. }, Err(error))
                if error.kind() == HttpErrorKind::Connect =>
            {
                let since = match *contact {
                    Contact::Failing { since, last }
                        if now - last < 4 * PATIENCE_WITH_STRANGERS =>
                    {
                        since
                    }
                    _ => now,
                };
                *contact = Contact::Failing { since, last: now };
                Err(if now - since < PATIENCE_WITH_STRANGERS {
                    error
                } else {
                    final_error(Outage(error.to_string()))
                })
            }
            (_, outcome) => {
                *contact = Contact::Made;
                outcome
            }
        }
    }

    async fn write(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let silence = self.bucket.silence;
        let silent = |elapsed| HttpError::new(HttpErrorKind::Timeout, elapsed);
        let upload = Duration::from_secs_f64(
            request.body().content_length() as f64 / SLOWEST_UPLOAD_BYTES_PER_SECOND,
        );
        let response = tokio::time::timeout(silence + upload, self.writes.execute(request))
            .await
            .map_err(silent)??;
        // S3 sends spaces while it copies a large object, or puts one together.
        let (head, body) = response.into_parts();
        let mut pieces = body.bytes_stream();
        let mut answer = Vec::new();
        while let Some(piece) =
            tokio::time::timeout(3 * silence, futures::StreamExt::next(&mut pieces))
                .await
                .map_err(silent)?
        {
            answer.extend(piece.map_err(interrupted)?);
        }
        Ok(HttpResponse::from_parts(head, answer.into()))
    }
}

impl Bucket {
    /// `request`, for the bucket's true region and the object's true key.
    fn addressed(
        &self,
        mut request: HttpRequest,
        region: &str,
        keys: Option<&AwsCredential>,
    ) -> Result<HttpRequest, HttpError> {
        let uri = request.uri();
        let host = uri.authority().map_or("", |it| it.as_str());
        let host = host.replace(
            &format!(".{}.amazonaws.", self.given_region),
            &format!(".{region}.amazonaws."),
        );
        let query = uri.query().map_or(String::new(), |query| format!("?{query}"));
        let address = format!(
            "{}://{host}{}{query}",
            uri.scheme_str().unwrap_or("https"),
            real_key(uri.path())
        );
        let is_as_signed =
            *uri == *address && region == self.given_region && self.profile_keys.is_none();
        *request.uri_mut() = address.parse().map_err(final_error)?;
        if let Some(keys) = keys.filter(|_| !is_as_signed) {
            // Either the body's hash, or a word which says that the body is not signed.
            let hash = request
                .headers()
                .get("x-amz-content-sha256")
                .and_then(|hash| hex::decode(hash).ok());
            request.headers_mut().remove("x-amz-security-token");
            let signer = AwsAuthorizer::new(keys, "s3", region).with_sign_payload(hash.is_some());
            signer.try_authorize(&mut request, hash.as_deref()).map_err(final_error)?;
        }
        Ok(request)
    }
}

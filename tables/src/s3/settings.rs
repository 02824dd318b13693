//! How to reach an S3 bucket, from the variables and profile files that AWS's own tools read.
//!
//! The machine's metadata service is asked for credentials only when the user opts in: elsewhere
//! than on AWS that address belongs to nobody, or to somebody else.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use datafusion::common::{Result, plan_datafusion_err, plan_err};
use futures::FutureExt;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::{BackoffConfig, ClientOptions, RetryConfig};
use url::Url;

use super::keys::{INSTANCE_CREDENTIALS, ProfileKeys};
use super::transport::Connector;
use crate::units::parse_duration;

const PATIENCE: &str = "FLIGHTX_S3_PATIENCE";
/// How long a request is tried again.
const USUAL_PATIENCE: Duration = Duration::from_secs(60);
/// As in AWS's own clients.
const LONGEST_PAUSE: Duration = Duration::from_secs(20);
/// A profile with any of these has a way to credentials.
const KEY_SOURCES: [&str; 5] =
    ["aws_access_key_id", "role_arn", "sso_session", "sso_start_url", "credential_process"];

pub(crate) type Variables = HashMap<String, String>;

pub(crate) fn environment() -> Variables {
    std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
        .filter(|(_, value)| !value.is_empty())
        .collect()
}

pub(crate) fn builder(bucket: &str, env: &Variables) -> Result<AmazonS3Builder> {
    let chosen = env.get("AWS_PROFILE").or(env.get("AWS_DEFAULT_PROFILE"));
    let profile_name = chosen.map_or("default", String::as_str);
    let profiles = profiles(profile_name)?;
    let in_profile = |key: &str| profiles.get(key).filter(|value| !value.is_empty());
    let setting = |variables: &[&str], key: &str| {
        let from_env = variables.iter().find_map(|name| env.get(*name));
        from_env.map(String::as_str).or(in_profile(key))
    };
    let patience = env.get(PATIENCE).map_or(Ok(USUAL_PATIENCE), |text| parse_duration(text));
    let patience = patience.map_err(|cause| plan_datafusion_err!("{PATIENCE}: {cause}"))?;
    let mut builder = AmazonS3Builder::new()
        .with_retry(retry(patience))
        .with_client_options(ClientOptions::new().with_timeout_disabled());
    for (name, value) in env.iter().filter(|(name, _)| name.starts_with("AWS_")) {
        match name.to_ascii_lowercase().parse() {
            Ok(AmazonS3ConfigKey::Token) | Err(_) => {}
            Ok(key) => builder = builder.with_config(key, value),
        }
    }

    let region = setting(&["AWS_REGION", "AWS_DEFAULT_REGION"], "region").unwrap_or("us-east-1");
    if !super::transport::is_region(region) {
        return plan_err!("'{region}' is not an AWS region");
    }
    builder = builder.with_bucket_name(bucket).with_region(region);
    let variables = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"];
    if let Some(endpoint) = setting(&variables, "endpoint_url") {
        let is_plain =
            |url: &Url| ["http", "https"].contains(&url.scheme()) && !url.authority().contains('@');
        let Some(url) = Url::parse(endpoint).ok().filter(is_plain) else {
            return plan_err!("the S3 endpoint must have the form http[s]://host[:port]");
        };
        builder = builder
            .with_config(AmazonS3ConfigKey::S3Endpoint, url.as_str().trim_end_matches('/'))
            .with_allow_http(url.scheme() == "http");
    }

    // The three come from one place: a token is good only with the keys that it was issued for.
    let keys = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"]
        .map(|name| env.get(name));
    if keys.iter().flatten().any(|key| key.contains(char::is_control)) {
        return plan_err!("an AWS key holds a line break or another control character");
    }
    let opted_in = env
        .get(INSTANCE_CREDENTIALS)
        .is_some_and(|value| value == "1" || value.eq_ignore_ascii_case("true"));
    let mut profile_keys = None;
    builder = match keys {
        [Some(id), Some(secret), token] => {
            builder = builder.with_access_key_id(id).with_secret_access_key(secret);
            token.into_iter().fold(builder, AmazonS3Builder::with_token)
        }
        [None, None, _] if KEY_SOURCES.into_iter().any(|key| in_profile(key).is_some()) => {
            let keys = profile_keys.insert(Arc::new(ProfileKeys::new(
                profile_name,
                region,
                opted_in,
                patience,
            )));
            builder.with_credentials(Arc::clone(keys) as _)
        }
        [None, None, _] if opted_in => builder,
        [None, None, _] => builder.with_skip_signature(true),
        _ => {
            return plan_err!("AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY must be given together");
        }
    };
    // The library keeps the machine's credentials up to date, and only a client that it has built shows them.
    let keys = builder.clone().build().ok().map(|client| Arc::clone(client.credentials()));
    let builder = keys.iter().cloned().fold(builder, AmazonS3Builder::with_credentials);
    Ok(builder.with_http_connector(Connector::new(region, keys, profile_keys, patience)))
}

/// The pauses double, with jitter.
fn retry(patience: Duration) -> RetryConfig {
    let init_backoff = Duration::from_millis(100);
    let max_backoff = (patience / 3).clamp(init_backoff, LONGEST_PAUSE);
    RetryConfig {
        backoff: BackoffConfig { init_backoff, max_backoff, base: 3.0 },
        max_retries: 1000,
        retry_timeout: patience,
    }
}

fn profiles(chosen: &str) -> Result<aws_config::profile::ProfileSet> {
    let (files, variables, names) = Default::default();
    // It reads the files at once, and never waits.
    let loaded =
        aws_config::profile::load(&files, &variables, &names, Some(chosen.to_owned().into()))
            .now_or_never();
    let profiles = loaded.ok_or_else(|| plan_datafusion_err!("cannot read the AWS profiles"))?;
    let profiles = profiles.map_err(|error| {
        plan_datafusion_err!("cannot read the AWS profiles: {}", super::keys::with_causes(&error))
    })?;
    if chosen != "default" && profiles.get_profile(chosen).is_none() {
        return plan_err!("the AWS profile '{chosen}' was not found");
    }
    Ok(profiles)
}

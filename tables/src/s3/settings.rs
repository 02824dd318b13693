//! How to reach an S3 bucket, from the variables and profile files that AWS's own tools read.
//!
//! The machine's metadata service is asked for credentials only when the user opts in: elsewhere
//! than on AWS that address belongs to nobody, or to somebody else.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use datafusion::common::{Result, plan_datafusion_err, plan_err};
use ini::{Ini, ParseOption};
use object_store::RetryConfig;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use url::Url;

const INSTANCE_CREDENTIALS: &str = "FLIGHTX_S3_INSTANCE_CREDENTIALS";

/// Ways in which a profile names credentials without holding them.
const INDIRECT: [&str; 4] = ["role_arn", "sso_session", "sso_start_url", "credential_process"];

/// Environment variables, or the settings of a profile.
pub(crate) type Settings = HashMap<String, String>;

pub(crate) fn environment() -> Settings {
    std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
        .filter(|(_, value)| !value.is_empty())
        .collect()
}

pub(crate) fn builder(bucket: &str, env: &Settings) -> Result<AmazonS3Builder> {
    let profile = profile(env)?;
    let setting = |variables: &[&str], key: &str| {
        let from_env = variables.iter().find_map(|name| env.get(*name));
        from_env.or(profile.get(key))
    };
    // The default goes on for three minutes, which looks like a hang when an endpoint is mistyped.
    let retry = RetryConfig {
        max_retries: 5,
        retry_timeout: Duration::from_secs(30),
        ..RetryConfig::default()
    };
    let mut builder = AmazonS3Builder::new().with_retry(retry);
    for (name, value) in env.iter().filter(|(name, _)| name.starts_with("AWS_")) {
        match name.to_ascii_lowercase().parse() {
            Ok(AmazonS3ConfigKey::Token) | Err(_) => {}
            Ok(key) => builder = builder.with_config(key, value),
        }
    }
    builder = builder.with_bucket_name(bucket);

    if let Some(region) = setting(&["AWS_REGION", "AWS_DEFAULT_REGION"], "region") {
        if !region.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)) {
            return plan_err!("'{region}' is not an AWS region");
        }
        builder = builder.with_region(region);
    }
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
    let names = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"];
    let keys = match names.map(|name| env.get(name)) {
        [None, None, _] => names.map(|name| profile.get(&name.to_ascii_lowercase())),
        keys => keys,
    };
    if keys.iter().flatten().any(|key| key.contains(char::is_control)) {
        return plan_err!("an AWS key holds a line break or another control character");
    }
    let opted_in = env
        .get(INSTANCE_CREDENTIALS)
        .is_some_and(|value| value == "1" || value.eq_ignore_ascii_case("true"));
    let indirect = INDIRECT.iter().find(|key| profile.contains_key(**key));
    match (keys, indirect) {
        ([Some(id), Some(secret), token], _) => {
            builder = builder.with_access_key_id(id).with_secret_access_key(secret);
            Ok(token.into_iter().fold(builder, AmazonS3Builder::with_token))
        }
        ([None, None, _], _) if opted_in => Ok(builder),
        ([None, None, _], Some(key)) => plan_err!(
            "the AWS profile uses {key}, which flightx does not follow; set the variables that \
             `aws configure export-credentials --format env` prints"
        ),
        ([None, None, _], None) => Ok(builder.with_skip_signature(true)),
        _ => plan_err!("AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY must be given together"),
    }
}

/// The chosen profile's settings. The credentials file wins over the config file.
fn profile(env: &Settings) -> Result<Settings> {
    let chosen = env.get("AWS_PROFILE").or(env.get("AWS_DEFAULT_PROFILE"));
    let name = chosen.map_or("default", String::as_str);
    let home = env.get("HOME").or(env.get("USERPROFILE"));
    let files =
        [("AWS_CONFIG_FILE", ".aws/config"), ("AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials")];
    let mut settings = None;
    for (variable, usual) in files {
        let usual = home.map(|home| PathBuf::from(home).join(usual));
        let path = env.get(variable).map(PathBuf::from).or(usual);
        let Some(path) = path.filter(|path| path.exists()) else {
            continue;
        };
        let verbatim =
            ParseOption { enabled_quote: false, enabled_escape: false, ..ParseOption::default() };
        // The parser's own message may quote the file.
        let file = Ini::load_from_file_opt(&path, verbatim).map_err(|_| {
            plan_datafusion_err!("cannot read '{}' as AWS profiles", path.display())
        })?;
        for title in [name.to_owned(), format!("profile {name}")] {
            if let Some(section) = file.section(Some(title)) {
                let pairs = section.iter().filter(|(_, value)| !value.is_empty());
                settings
                    .get_or_insert_with(Settings::new)
                    .extend(pairs.map(|(key, value)| (key.to_ascii_lowercase(), value.to_owned())));
            }
        }
    }
    if settings.is_none() && name != "default" {
        return plan_err!("the AWS profile '{name}' was not found");
    }
    Ok(settings.unwrap_or_default())
}

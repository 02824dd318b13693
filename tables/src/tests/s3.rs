//! S3's settings and messages. No test here makes a request: `tests/test_s3.py` has a server.

use datafusion::common::Result;
use object_store::aws::AmazonS3ConfigKey::{AccessKeyId, Region, S3Endpoint, SkipSignature, Token};

use super::Folder;
use crate::location::Location;
use crate::{Access, aws, stores};

fn settings(pairs: &[(&str, &str)]) -> Result<[String; 5]> {
    let env = pairs.iter().map(|&(name, value)| (name.into(), value.into()));
    let builder = aws::builder("bucket", &env.collect())?;
    let keys = [AccessKeyId, Token, Region, S3Endpoint, SkipSignature];
    Ok(keys.map(|key| builder.get_config_value(&key).unwrap_or_default()))
}

#[test]
fn without_keys_requests_are_unsigned_unless_the_user_opts_in() {
    assert_eq!(settings(&[]).unwrap(), ["", "", "", "", "true"]);
    let opted_in = settings(&[("FLIGHTX_S3_INSTANCE_CREDENTIALS", "true")]);
    assert_eq!(opted_in.unwrap(), ["", "", "", "", "false"]);
    assert!(settings(&[("AWS_ACCESS_KEY_ID", "half")]).is_err());
}

#[test]
fn variables_win_over_the_profile() {
    let lake = Folder::new();
    let config = "[profile lab]\nregion = eu-west-1\nendpoint_url = http://127.0.0.1:9000\n\
                  s3 =\n  max_concurrent_requests = 4\n[profile sso]\nsso_session = work\n";
    lake.put_bytes(".aws/config", config);
    let keys =
        "[lab]\naws_access_key_id = lab\naws_secret_access_key = a\\b\naws_session_token = t=\n";
    lake.put_bytes(".aws/credentials", keys);
    let home = lake.location("");
    let mut env = vec![("HOME", home.as_str()), ("AWS_PROFILE", "lab")];
    let endpoint = "http://127.0.0.1:9000";
    assert_eq!(settings(&env).unwrap(), ["lab", "t=", "eu-west-1", endpoint, "false"]);
    env.extend([("AWS_ACCESS_KEY_ID", "own"), ("AWS_SECRET_ACCESS_KEY", "s"), ("AWS_REGION", "r")]);
    assert_eq!(settings(&env).unwrap(), ["own", "", "r", endpoint, "false"]);
    for (profile, cause) in [("sso", "sso_session"), ("gone", "not found")] {
        let error = settings(&[("HOME", &home), ("AWS_PROFILE", profile)]).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn messages_hold_no_credentials() {
    let reply = "403 Forbidden: <?xml version=\"1.0\"?><Error><Code>SignatureDoesNotMatch</Code>\
                 <AWSAccessKeyId>secret</AWSAccessKeyId></Error>";
    assert_eq!(stores::scrub(&reply), "403 Forbidden: SignatureDoesNotMatch");
    let errors = [
        Location::parse("s3://key:secret@bucket/t").unwrap_err(),
        Location::parse("https://key:secret@host/t").unwrap_err(),
        settings(&[("AWS_ENDPOINT_URL", "http://key:secret@127.0.0.1")]).unwrap_err(),
    ];
    for error in errors {
        assert!(!error.to_string().contains("secret"), "{error}");
    }
}

#[test]
fn a_grant_covers_whole_names_in_one_bucket() {
    let mut access = Access::restricted();
    access.allow_read("s3://bucket/lake").unwrap();
    let may_read = |url| Location::parse(url).and_then(|url| access.check_read(&url)).is_ok();
    assert!(may_read("s3://bucket/lake/day=1/*.parquet"));
    let outside = [
        "s3://bucket/lakes",
        "s3://other/lake",
        "s3://bucket/lake/../x",
        "s3://bucket/l*",
        "/lake",
    ];
    for url in outside {
        assert!(!may_read(url), "{url}");
    }
}

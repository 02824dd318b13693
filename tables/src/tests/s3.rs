//! S3's settings and messages. No test here makes a request: `tests/test_s3.py` has a server.

use crate::location::Location;
use crate::{Access, s3, stores};

#[test]
fn messages_hold_no_credentials() {
    let reply = "403 Forbidden: <?xml version=\"1.0\"?><Error><Code>SignatureDoesNotMatch</Code>\
                 <AWSAccessKeyId>secret</AWSAccessKeyId></Error>";
    assert_eq!(stores::scrub(&reply), "403 Forbidden: SignatureDoesNotMatch");
    let errors = [
        Location::parse("s3://key:secret@bucket/t").unwrap_err(),
        Location::parse("https://key:secret@host/t").unwrap_err(),
        s3::builder(
            "bucket",
            &[("AWS_ENDPOINT_URL".into(), "http://key:secret@127.0.0.1".into())].into(),
        )
        .unwrap_err(),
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

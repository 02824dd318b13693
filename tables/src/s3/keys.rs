//! The credentials of an AWS profile, from `aws-config`: plain keys, a role, SSO or a program.
//!
//! They are fetched again before they run out, and whenever S3 refuses them. So keys that are rotated in the
//! profile's file are picked up by a server that keeps running.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use aws_config::Region;
use aws_config::profile::ProfileFileCredentialsProvider;
use aws_config::provider_config::ProviderConfig;
use aws_credential_types::credential_fn::provide_credentials_fn;
use aws_credential_types::provider::ProvideCredentials;
use aws_credential_types::provider::error::CredentialsError;
use object_store::aws::AwsCredential;
use object_store::{CredentialProvider, Error};
use tokio::sync::Mutex;

use crate::outage::causes;

pub(super) const INSTANCE_CREDENTIALS: &str = "FLIGHTX_S3_INSTANCE_CREDENTIALS";
/// What a profile's `credential_source` may name, that asks the machine.
const MACHINE_SOURCES: [&str; 2] = ["Ec2InstanceMetadata", "EcsContainer"];
/// Keys are fetched again this long before they run out. Those that never do are kept this long.
const MARGIN: Duration = Duration::from_secs(300);

#[derive(Debug)]
pub(super) struct ProfileKeys {
    profile: String,
    region: String,
    may_ask_machine: bool,
    patience: Duration,
    /// With the time until which they are used.
    current: Mutex<Option<(Arc<AwsCredential>, SystemTime)>>,
}

impl ProfileKeys {
    pub fn new(profile: &str, region: &str, may_ask_machine: bool, patience: Duration) -> Self {
        Self {
            profile: profile.to_owned(),
            region: region.to_owned(),
            may_ask_machine,
            patience,
            current: Mutex::default(),
        }
    }

    /// Called when S3 has refused `refused`. Says whether there are other keys now.
    pub async fn renew(&self, refused: &Arc<AwsCredential>) -> bool {
        self.current.lock().await.take_if(|(keys, _)| Arc::ptr_eq(keys, refused));
        self.get_credential().await.is_ok_and(|keys| keys != *refused)
    }

    async fn fetch(&self) -> Result<(AwsCredential, SystemTime), String> {
        // A provider reads the profile's files only once, so each fetch has a new one.
        let config = ProviderConfig::default().with_region(Some(Region::new(self.region.clone())));
        let mut provider = ProfileFileCredentialsProvider::builder()
            .configure(&config)
            .profile_name(&self.profile);
        for source in MACHINE_SOURCES.into_iter().filter(|_| !self.may_ask_machine) {
            let refusal = move || {
                format!(
                    "it asks the machine, through {source}; allow that with {INSTANCE_CREDENTIALS}=true"
                )
            };
            let refuse =
                move || async move { Err(CredentialsError::invalid_configuration(refusal())) };
            provider = provider.with_custom_provider(source, provide_credentials_fn(refuse));
        }
        let found =
            tokio::time::timeout(self.patience, provider.build().provide_credentials()).await;
        let found = found.map_err(|_| format!("there was no answer in {:?}", self.patience))?;
        let found = found.map_err(|error| with_causes(&error))?;
        let keys = AwsCredential {
            key_id: found.access_key_id().to_owned(),
            secret_key: found.secret_access_key().to_owned(),
            token: found.session_token().map(str::to_owned),
        };
        if keys.token.iter().chain([&keys.key_id]).any(|key| key.contains(char::is_control)) {
            return Err("a key holds a line break or another control character".to_owned());
        }
        let now = SystemTime::now();
        let left = found.expiry().map(|end| end.duration_since(now).unwrap_or_default());
        Ok((keys, now + left.map_or(MARGIN, |left| left.saturating_sub(MARGIN).max(left / 2))))
    }
}

#[async_trait]
impl CredentialProvider for ProfileKeys {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let mut current = self.current.lock().await;
        if let Some((keys, _)) = current.as_ref().filter(|(_, until)| SystemTime::now() < *until) {
            return Ok(Arc::clone(keys));
        }
        let (keys, until) = self.fetch().await.map_err(|cause| Error::Generic {
            store: "S3",
            source: format!("the AWS profile '{}' gives no credentials: {cause}", self.profile)
                .into(),
        })?;
        Ok(Arc::clone(&current.insert((Arc::new(keys), until)).0))
    }
}

/// The library's errors say little without them.
pub(super) fn with_causes(error: &(dyn std::error::Error + 'static)) -> String {
    causes(error).map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

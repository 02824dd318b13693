//! Certificates, and the endpoints and acceptors made from them.
//!
//! Every connection that flightx opens gets its endpoint here, so this is also where a URL is checked,
//! and where a plain one is refused once TLS is set up.

use std::path::Path;
use std::sync::Arc;

use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::client::danger::{
    HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier,
};
use tokio_rustls::rustls::crypto::{self, WebPkiSupportedAlgorithms, aws_lc_rs};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use tokio_rustls::rustls::{self, DigitallySignedStruct, ServerConfig, SignatureScheme};
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint};

use super::Security;
use crate::{Error, Result};

/// How to tell that a peer is the one that was meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Trust {
    Authority,
    /// It is in this process, so it has this node's certificate, whatever names that lists.
    OwnCertificate,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Tls {
    identity: Option<(Arc<ServerConfig>, Arc<Pinned>)>,
    ca: Option<Certificate>,
}

fn unusable(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::invalid(format!("cannot use '{}' for TLS: {cause}", path.display()))
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let all = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let all = all.map_err(|cause| unusable(path, cause))?;
    if all.is_empty() { Err(unusable(path, "it holds no certificate")) } else { Ok(all) }
}

impl Tls {
    pub fn load(security: &Security) -> Result<Self> {
        let mut tls = Self::default();
        if let Some(path) = &security.ca {
            certificates(path)?;
            let pem = std::fs::read(path).map_err(|cause| unusable(path, cause))?;
            tls.ca = Some(Certificate::from_pem(pem));
        }
        if let Some((cert, key)) = &security.identity {
            let chain = certificates(cert)?;
            let provider = aws_lc_rs::default_provider();
            let algorithms = provider.signature_verification_algorithms;
            let pinned = Pinned { certificate: chain[0].clone(), algorithms };
            let secret = PrivateKeyDer::from_pem_file(key).map_err(|cause| unusable(key, cause))?;
            let config = ServerConfig::builder_with_provider(Arc::new(provider))
                .with_safe_default_protocol_versions()
                .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, secret));
            let config = config.map_err(|cause| unusable(key, cause))?;
            tls.identity = Some((Arc::new(config), Arc::new(pinned)));
        }
        Ok(tls)
    }

    pub fn is_on(&self) -> bool {
        self.identity.is_some()
    }

    /// `protocol` is the one to offer by ALPN.
    pub fn acceptor(&self, protocol: &str) -> Option<TlsAcceptor> {
        let mut config = ServerConfig::clone(&self.identity.as_ref()?.0);
        config.alpn_protocols = vec![protocol.into()];
        Some(Arc::new(config).into())
    }

    /// The endpoint of `grpc://HOST:PORT` or `grpc+tls://HOST:PORT`.
    pub fn endpoint(&self, url: &str, trust: Trust) -> Result<Endpoint> {
        let wrong = || {
            Error::invalid(format!(
                "'{url}' is not of the form grpc://HOST:PORT or grpc+tls://HOST:PORT"
            ))
        };
        let (scheme, address) = url.split_once("://").unwrap_or(("grpc", url));
        let encrypted = match scheme {
            "grpc" | "grpc+tcp" => false,
            "grpc+tls" => true,
            _ => return Err(wrong()),
        };
        let uri = format!("{}://{address}", if encrypted { "https" } else { "http" });
        let endpoint = Endpoint::from_shared(uri).map_err(|_| wrong())?;
        endpoint.uri().port().ok_or_else(wrong)?;
        let config = ClientTlsConfig::new();
        let endpoint = match (&self.identity, &self.ca) {
            // Silently sending the token in the clear is the last thing that its owner wants.
            (Some(_), _) | (_, Some(_)) if !encrypted => {
                return Err(Error::invalid(format!("TLS is set up, so use grpc+tls://{address}")));
            }
            _ if !encrypted => Ok(endpoint),
            (Some((_, pinned)), _) if trust == Trust::OwnCertificate => {
                endpoint.tls_config_with_verifier(config, Arc::clone(pinned) as _)
            }
            (_, Some(ca)) => endpoint.tls_config(config.ca_certificate(ca.clone())),
            (_, None) => endpoint.tls_config(config.with_native_roots()),
        };
        endpoint.map_err(|cause| Error::invalid(format!("cannot set up TLS for {url}: {cause:?}")))
    }
}

/// Accepts a server that proves it has the key of one certificate.
#[derive(Debug)]
struct Pinned {
    certificate: CertificateDer<'static>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Pinned {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        match *certificate == self.certificate {
            true => Ok(ServerCertVerified::assertion()),
            false => Err(rustls::CertificateError::UnknownIssuer.into()),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

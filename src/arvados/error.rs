//! What can go wrong with a request, and what the caller may conclude from it.

use std::time::Duration;

/// No variant holds a token or a signature, so all are safe to log.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("cannot reach {host}: {cause}")]
    Unreachable { host: String, cause: String },
    #[error(
        "the TLS certificate of {host} is not trusted ({cause}). Name its authority in \
         SSL_CERT_FILE, or set ARVADOS_API_HOST_INSECURE=true to accept any certificate"
    )]
    Untrusted { host: String, cause: String },
    #[error("lost the connection to {host}: {cause}")]
    Interrupted { host: String, cause: String },
    #[error("{host} was silent for {waited:?}")]
    Silent { host: String, waited: Duration },
    #[error(
        "{host} refused the API token (401 {message:?}). Check that ARVADOS_API_TOKEN is for this \
         cluster and has not expired"
    )]
    BadToken { host: String, message: String },
    #[error("{host} refused the block's signature, which may have expired: {message:?}")]
    BadSignature { host: String, message: String },
    #[error("{host} answered {status}: {message:?}")]
    Status { host: String, status: u16, message: String, retry_after: Option<Duration> },
    #[error("cannot understand the reply of {host}: {cause}")]
    BadReply { host: String, cause: String },
    #[error("{host} sent a corrupt block: {cause}")]
    Corrupt { host: String, cause: String },
    #[error("{host} is not an Arvados API server; check ARVADOS_API_HOST ({cause})")]
    NotArvados { host: String, cause: String },
    #[error(
        "writing needs Arvados 3.0 or later, and this cluster's API revision is {revision:?}: an \
         older cluster cannot change one file without overwriting other writers' files"
    )]
    TooOld { revision: String },
    #[error("the request has {size} bytes, and the cluster takes at most {limit}")]
    TooLarge { size: usize, limit: usize },
    #[error("the cluster lists no Keep service to {0}")]
    NoServices(&'static str),
    #[error(
        "Keep stored {stored} of the {wanted} copies wanted in storage classes {classes:?}{}",
        .cause.as_ref().map(|cause| format!(": {cause}")).unwrap_or_default()
    )]
    TooFewCopies { stored: u32, wanted: u32, classes: Vec<String>, cause: Option<Box<Error>> },
    #[error("cannot make the request: {0}")]
    Unsendable(String),
    /// The last attempt's error, when an earlier attempt went unanswered.
    #[error("{0} (an earlier attempt may have taken effect)")]
    InDoubt(Box<Error>),
}

impl Error {
    /// The HTTP status that the failure amounts to, if a server answered.
    pub fn status(&self) -> Option<u16> {
        match self {
            Self::Status { status, .. } => Some(*status),
            Self::BadToken { .. } | Self::BadSignature { .. } => Some(401),
            Self::TooLarge { .. } => Some(413),
            Self::InDoubt(cause) | Self::TooFewCopies { cause: Some(cause), .. } => cause.status(),
            _ => None,
        }
    }

    /// Whether the same request might succeed later.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Unreachable { .. }
            | Self::Interrupted { .. }
            | Self::Silent { .. }
            | Self::Corrupt { .. } => true,
            Self::Status { status, .. } => matches!(status, 408 | 429 | 500 | 502..=504),
            Self::InDoubt(cause) | Self::TooFewCopies { cause: Some(cause), .. } => {
                cause.is_transient()
            }
            _ => false,
        }
    }

    /// Whether the request may have taken effect, or still may, in spite of this error.
    pub fn may_have_applied(&self) -> bool {
        match self {
            Self::Interrupted { .. }
            | Self::Silent { .. }
            | Self::BadReply { .. }
            | Self::InDoubt(_) => true,
            // This is how a full queue turns a request away; any other 503 may come from a gateway
            // that had already passed it on.
            Self::Status { status: 503, message, retry_after, .. } => {
                !message.is_empty() && retry_after.is_none()
            }
            Self::Status { status, .. } => *status >= 500 && *status != 507,
            _ => false,
        }
    }

    /// Whether the store has no space left.
    pub fn is_full(&self) -> bool {
        self.status() == Some(507)
    }

    /// Whether the owner has another record of that name. Rails answers 422 for nearly everything,
    /// so only the text tells.
    pub fn is_name_clash(&self) -> bool {
        match self {
            Self::Status { status: 422, message, .. } => {
                ["unique", "already"].iter().any(|word| message.to_lowercase().contains(word))
            }
            Self::InDoubt(cause) => cause.is_name_clash(),
            _ => false,
        }
    }

    pub(super) fn retry_after(&self) -> Option<Duration> {
        match self {
            Self::Status { retry_after, .. } => *retry_after,
            _ => None,
        }
    }
}

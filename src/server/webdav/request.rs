//! What a request names, and the checks that dav-server leaves out.

use axum::http::header::{self, HeaderMap, HeaderValue};
use axum::http::request::Parts;
use axum::http::{Method, StatusCode};
use bytes::Bytes;
use dav_server::davpath::DavPath;
use xml::reader::{EventReader, XmlEvent};

use crate::commit::is_reserved_name;
use crate::manifest::{RECORD_FILE, is_portable_data_hash, path};
use crate::server::{Error, Result};

/// dav-server's own limit.
pub const MAX_XML_BYTES: usize = 64 << 10;

/// dav-server builds and prints its trees by recursion.
const MAX_XML_DEPTH: usize = 64;

pub struct Request {
    pub head: Parts,
    /// Empty for a PUT, whose body is streamed.
    pub xml: Bytes,
    /// `/c=ID`, as the client wrote it.
    pub prefix: String,
    /// The collection's uuid or hash.
    pub id: String,
    pub path: String,
    pub destination: Option<String>,
}

impl Request {
    pub fn new(mut head: Parts, xml: Bytes) -> Result<Self> {
        let (prefix, path) = split(head.uri.path())?;
        // As in keep-web, the plus of a hash may be written as a minus.
        let hash = prefix["/c=".len()..].replace('-', "+");
        let id = if is_portable_data_hash(&hash) { hash } else { prefix["/c=".len()..].to_owned() };
        let destination = match head.method.as_str() {
            "COPY" | "MOVE" => Some(destination(&head.headers, &prefix, &path)?),
            _ => None,
        };
        // dav-server logs the URL, whose query may hold an API token.
        head.uri = head.uri.path().parse().expect("it was the path of a URL");
        check_headers(&head)?;
        adapt_headers(&mut head);
        if matches!(head.method.as_str(), "PROPFIND" | "PROPPATCH" | "LOCK") && !xml.is_empty() {
            check_xml(&xml)?;
        }
        let request = Self { head, xml, prefix, id, path, destination };
        if request.is_write() {
            request.check_write()?;
        }
        Ok(request)
    }

    pub fn is(&self, method: &str) -> bool {
        self.head.method == method
    }

    pub fn is_write(&self) -> bool {
        !matches!(self.head.method.as_str(), "GET" | "HEAD" | "OPTIONS" | "PROPFIND")
    }

    /// Whether it is an upload that shows no sign of meeting a file, a lock or a refusal.
    pub fn may_create(&self) -> bool {
        let has = |name| self.head.headers.contains_key(name);
        let signs = ["if", "if-match", "if-unmodified-since", "expect"];
        self.is("PUT") && !self.path.is_empty() && !signs.into_iter().any(has)
    }

    pub fn is_shallow(&self) -> bool {
        self.head.headers.get("depth").is_some_and(|depth| depth == "0")
    }

    /// The path, and the destination if there is one.
    pub fn paths(&self) -> impl Iterator<Item = &str> {
        std::iter::once(&*self.path).chain(self.destination.as_deref())
    }

    fn check_write(&self) -> Result<()> {
        if is_portable_data_hash(&self.id) {
            Err(not_allowed("a collection that is named by its hash cannot change"))
        } else if self.is("PATCH") {
            Err(not_allowed("a file is written whole, with PUT"))
        } else if self.is("DELETE") && self.path.is_empty() {
            Err(not_allowed("the collection itself is deleted through the API"))
        } else if let Some(path) = self.paths().find(|path| is_reserved(path)) {
            Err(Error::forbidden(format!("{path:?} has a reserved name")))
        } else {
            Ok(())
        }
    }
}

pub fn not_allowed(message: &str) -> Error {
    Error::Refused(StatusCode::METHOD_NOT_ALLOWED, message.into())
}

pub fn is_reserved(path: &str) -> bool {
    path::beneath(path, RECORD_FILE).is_some() || path::components(path).any(is_reserved_name)
}

/// The path within the collection.
pub fn relative(path: &DavPath) -> String {
    String::from_utf8_lossy(path.as_bytes()).trim_matches('/').to_owned()
}

/// The prefix and the path within the collection, read from a URL's path as dav-server reads them.
fn split(encoded: &str) -> Result<(String, String)> {
    let malformed =
        || Error::bad_request("a path is /c=ID/ and then names in percent-encoded UTF-8");
    let decoded = DavPath::new(encoded).map_err(|_| malformed())?;
    let rest = str::from_utf8(decoded.as_bytes()).ok().and_then(|all| all.strip_prefix("/c="));
    let rest = rest.ok_or_else(malformed)?.trim_end_matches('/');
    let (id, path) = rest.split_once('/').unwrap_or((rest, ""));
    if !path::is_within_limits(path) {
        let limits = format!("{} bytes and {} names", path::MAX_LENGTH, path::MAX_DEPTH);
        return Err(Error::Refused(
            StatusCode::URI_TOO_LONG,
            format!("a path has at most {limits}"),
        ));
    }
    Ok((format!("/c={id}"), path.to_owned()))
}

fn destination(headers: &HeaderMap, prefix: &str, source: &str) -> Result<String> {
    let given = headers.get("destination").and_then(|value| value.to_str().ok());
    let given = given.ok_or_else(|| Error::bad_request("the Destination header is missing"))?;
    if given.contains('#') {
        // Cut off there, it could name a directory, which would then be replaced.
        return Err(Error::bad_request("a # in the Destination header must be written as %23"));
    }
    let url = url::Url::parse(given);
    let (collection, path) = split(url.as_ref().map_or(given, url::Url::path))?;
    if collection != prefix {
        let message = "the destination is in another collection";
        Err(Error::Refused(StatusCode::BAD_GATEWAY, message.into()))
    } else if path::overlap(source, &path) {
        Err(Error::forbidden("the source and the destination are the same, or one holds the other"))
    } else {
        Ok(path)
    }
}

/// dav-server takes a header that it cannot read for an absent one, and would write regardless.
fn check_headers(head: &Parts) -> Result<()> {
    let is_tag = |tag: &str| {
        let tag = tag.trim().trim_start_matches("W/").strip_prefix('"');
        tag.and_then(|tag| tag.strip_suffix('"')).is_some_and(|tag| !tag.contains('"'))
    };
    for (name, value) in &head.headers {
        let text = value.to_str().unwrap_or_default();
        let expected = match name.as_str() {
            "if-match" | "if-none-match" if text != "*" && !text.split(',').all(is_tag) => {
                "* or entity tags in double quotes"
            }
            "if-unmodified-since" if httpdate::parse_http_date(text).is_err() => "an HTTP date",
            "if" if !text.ends_with(')') => "lists of conditions in parentheses",
            "overwrite" if !matches!(text, "T" | "F") => "T or F",
            "depth" if !matches!(text, "0" | "1" | "infinity" | "Infinity") => "0, 1 or infinity",
            "content-range" if head.method == Method::PUT => "absent: a file is written whole",
            _ => continue,
        };
        return Err(Error::bad_request(format!("the {name} header must be {expected}")));
    }
    Ok(())
}

fn adapt_headers(head: &mut Parts) {
    let headers = &mut head.headers;
    // dav-server is not given the body of a PUT. With the last it would list a tree to any depth.
    for name in ["content-length", "x-expected-entity-length", "x-litmus"] {
        headers.remove(name);
    }
    // A server may answer any range with the whole. dav-server frames several wrongly, and its sums
    // overflow near the largest number.
    let is_awkward = |range: &HeaderValue| {
        let range = range.as_bytes();
        range.contains(&b',') || range.split(|byte| !byte.is_ascii_digit()).any(|n| n.len() > 18)
    };
    if headers.get(header::RANGE).is_some_and(is_awkward) {
        headers.remove(header::RANGE);
    }
    if head.method == "PROPFIND" {
        headers.entry("depth").or_insert(HeaderValue::from_static("1"));
    }
}

fn check_xml(xml: &[u8]) -> Result<()> {
    let mut depth = 0;
    for event in EventReader::new(xml) {
        match event.map_err(|error| Error::bad_request(format!("the body is not XML: {error}")))? {
            XmlEvent::StartElement { .. } if depth == MAX_XML_DEPTH => {
                return Err(Error::bad_request(format!("the XML nests over {MAX_XML_DEPTH} deep")));
            }
            XmlEvent::StartElement { .. } => depth += 1,
            XmlEvent::EndElement { .. } => depth -= 1,
            _ => {}
        }
    }
    Ok(())
}

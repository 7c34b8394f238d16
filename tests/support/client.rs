//! A plain client of the API and of Keep. It shares no network code with keepfs, and never retries.

use std::collections::HashMap;
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use keepfs::manifest::{self, Digest, Dir, Extent, Locator, MAX_BLOCK_SIZE, Node};
use reqwest::header::HeaderMap;
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};

use super::server::setting;
use super::wait::block_on;
use super::{Tree, keepfs};

/// Where a client finds a server or a proxy, and the token that it uses there.
#[derive(Clone)]
pub struct Endpoint {
    pub host: String,
    pub token: String,
}

impl Endpoint {
    pub fn from_settings(file: &Path) -> Self {
        Self { host: setting(file, "ARVADOS_API_HOST"), token: setting(file, "ARVADOS_API_TOKEN") }
    }

    pub fn with_token(&self, token: &str) -> Self {
        Self { host: self.host.clone(), token: token.to_owned() }
    }

    pub fn url(&self) -> String {
        format!("https://{}", self.host)
    }

    pub fn env(&self) -> [(&'static str, String); 3] {
        [
            ("ARVADOS_API_HOST", self.host.clone()),
            ("ARVADOS_API_TOKEN", self.token.clone()),
            ("ARVADOS_API_HOST_INSECURE", "true".to_owned()),
        ]
    }

    /// The keepfs binary, pointed at this endpoint.
    pub fn keepfs(&self) -> Command {
        let mut command = keepfs();
        command.envs(self.env());
        command
    }

    pub fn client(&self) -> Client {
        let http = http_client().timeout(Duration::from_secs(120)).build().unwrap();
        Client { endpoint: self.clone(), http, keep_url: OnceLock::new() }
    }
}

pub(super) fn http_client() -> reqwest::ClientBuilder {
    reqwest::Client::builder()
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .tls_danger_accept_invalid_certs(true)
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Reply {
    pub fn try_to(request: RequestBuilder) -> reqwest::Result<Self> {
        block_on(async {
            let response = request.send().await?;
            let (status, headers) = (response.status().as_u16(), response.headers().clone());
            Ok(Self { status, headers, body: response.bytes().await? })
        })
    }

    #[track_caller]
    pub fn to(request: RequestBuilder) -> Self {
        Self::try_to(request).unwrap()
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        assert!((200..300).contains(&self.status), "status {}: {}", self.status, self.text());
        self
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap()
    }
}

#[derive(Clone)]
pub struct Client {
    endpoint: Endpoint,
    http: reqwest::Client,
    keep_url: OnceLock<String>,
}

impl Client {
    /// A request with the token, for [`Reply::to`]. The target is a whole URL, an absolute path, or
    /// a path beneath `/arvados/v1/`.
    pub fn request(&self, method: &str, target: &str) -> RequestBuilder {
        let url = match target {
            _ if target.starts_with("http") => target.to_owned(),
            _ if target.starts_with('/') => self.endpoint.url() + target,
            _ => format!("{}/arvados/v1/{target}", self.endpoint.url()),
        };
        let method = Method::from_bytes(method.as_bytes()).unwrap();
        self.http.request(method, url).bearer_auth(&self.endpoint.token)
    }

    /// Sends a JSON body, and accepts any status.
    #[track_caller]
    pub fn call(&self, method: &str, target: &str, body: &Value) -> Reply {
        Reply::to(self.request(method, target).json(body))
    }

    #[track_caller]
    pub fn get(&self, target: &str) -> Value {
        Reply::to(self.request("GET", target)).ok().json()
    }

    /// Makes a record, such as a `"group"`, and returns its uuid.
    #[track_caller]
    pub fn create(&self, kind: &str, attributes: Value) -> String {
        let reply = self.call("POST", &format!("{kind}s"), &json!({ kind: attributes }));
        reply.ok().json()["uuid"].as_str().unwrap().to_owned()
    }

    /// Makes an empty collection, and returns its uuid.
    pub fn new_collection(&self) -> String {
        self.create("collection", json!({}))
    }

    pub fn collection_of(&self, files: &Tree) -> String {
        self.create("collection", json!({ "manifest_text": self.store(files) }))
    }

    pub fn keep_url(&self) -> &str {
        self.keep_url.get_or_init(|| service_url(&self.get("keep_services/accessible")["items"][0]))
    }

    /// Returns the signed locator.
    #[track_caller]
    pub fn put_block(&self, data: &[u8]) -> String {
        let url = format!("{}/{}", self.keep_url(), Digest::of(data));
        Reply::to(self.request("PUT", &url).body(data.to_vec())).ok().text().trim().to_owned()
    }

    pub fn get_block(&self, locator: &str) -> Reply {
        Reply::to(self.request("GET", &format!("{}/{locator}", self.keep_url())))
    }

    /// Packs the files into blocks, and returns their signed manifest.
    pub fn store(&self, files: &Tree) -> String {
        let data = files.values().map(Vec::as_slice).collect::<Vec<_>>().concat();
        let put = |block| Arc::<Locator>::new(self.put_block(block).parse().unwrap());
        let blocks: Vec<_> = data.chunks(MAX_BLOCK_SIZE).map(put).collect();
        let (mut root, mut position) = (Dir::default(), 0);
        for (path, content) in files {
            let end = position + content.len();
            let extents = std::iter::from_fn(|| {
                let (index, offset) = (position / MAX_BLOCK_SIZE, position % MAX_BLOCK_SIZE);
                let len = (end - position).min(MAX_BLOCK_SIZE - offset);
                position += len;
                let block = || blocks[index].clone();
                (len > 0).then(|| Extent { block: block(), offset: offset as u32, len: len as u32 })
            });
            match path.strip_suffix('/') {
                Some(dir) => root.make_dir(dir).map(drop).unwrap(),
                None => root.insert(path, manifest::Extents::from_iter(extents).into()).unwrap(),
            }
        }
        manifest::print(&root)
    }

    pub fn replace_files(&self, uuid: &str, replace_files: Value, manifest: &str) -> Reply {
        let collection = match manifest {
            "" => json!({}),
            text => json!({ "manifest_text": text }),
        };
        let body =
            json!({"replace_files": replace_files, "collection": collection, "select": ["uuid"]});
        self.call("PUT", &format!("collections/{uuid}"), &body)
    }

    /// Writes one file with no precondition, as keep-web does, and accepts any status.
    pub fn try_put_file(&self, uuid: &str, path: &str, content: &[u8]) -> Reply {
        let manifest = format!(". {} 0:{}:file\n", self.put_block(content), content.len());
        self.replace_files(uuid, json!({ format!("/{path}"): "manifest_text/file" }), &manifest)
    }

    #[track_caller]
    pub fn put_file(&self, uuid: &str, path: &str, content: impl AsRef<[u8]>) {
        self.try_put_file(uuid, path, content.as_ref()).ok();
    }

    #[track_caller]
    pub fn remove(&self, uuid: &str, path: &str) {
        self.replace_files(uuid, json!({ format!("/{path}"): "" }), "").ok();
    }

    #[track_caller]
    pub fn manifest(&self, id: &str) -> String {
        self.get(&format!("collections/{id}"))["manifest_text"].as_str().unwrap().to_owned()
    }

    #[track_caller]
    pub fn portable_data_hash(&self, uuid: &str) -> String {
        self.get(&format!("collections/{uuid}"))["portable_data_hash"].as_str().unwrap().to_owned()
    }

    /// All that the collection holds, with any claims and receipts, read from Keep and verified.
    #[track_caller]
    pub fn tree(&self, id: &str) -> Tree {
        let (mut tree, mut blocks) = (Tree::new(), HashMap::new());
        let root = Node::from(manifest::parse(&self.manifest(id)).unwrap());
        root.walk("", &mut |path, node| match node {
            Node::Dir(_) if path.is_empty() => {}
            Node::Dir(_) => drop(tree.insert(format!("{path}/"), Vec::new())),
            Node::File(file) => {
                let content = tree.entry(path.to_owned()).or_default();
                for Extent { block, offset, len } in file.extents.iter() {
                    let bytes = blocks.entry(block.id()).or_insert_with(|| self.verified(block));
                    content.extend_from_slice(&bytes[*offset as usize..][..*len as usize]);
                }
            }
        });
        tree
    }

    fn verified(&self, block: &Locator) -> Bytes {
        let bytes = self.get_block(&block.to_string()).ok().body;
        assert_eq!(Digest::of(&bytes), block.id().md5, "Keep sent a corrupt block");
        bytes
    }
}

pub(super) fn service_url(service: &Value) -> String {
    let scheme = if service["service_ssl_flag"] == true { "https" } else { "http" };
    format!("{scheme}://{}:{}", service["service_host"].as_str().unwrap(), service["service_port"])
}

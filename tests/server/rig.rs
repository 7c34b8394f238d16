//! A server with all that its store needs, and what the tests here do with it.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use futures::{SinkExt, StreamExt};
use keepfs::manifest::Digest;
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;

use crate::support::wait::RUNTIME;
use crate::support::{Client, Endpoint, Flavor, Postgres, Reply, Run, S3, Server, Store};

/// A store whose URLs the test knows.
#[derive(Default)]
pub struct Place {
    pub store: Store,
    flags: Vec<String>,
    env: Vec<(&'static str, String)>,
}

impl Place {
    pub fn remote(database: &str, s3: &S3, bucket: &str) -> Self {
        let flags = ["--database", database, "--blocks", bucket].map(String::from).into();
        Self { store: Store::default(), flags, env: s3.env().into() }
    }

    fn complete<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.args(&self.flags).envs(self.env.clone())
    }

    pub fn command(&self, words: &[&str]) -> Command {
        let mut command = self.store.command(words);
        self.complete(&mut command);
        command
    }

    pub fn serve(&self, flags: &[&str]) -> Server {
        Server::with(&self.store, Flavor::Ours, |command| self.complete(command).args(flags))
    }
}

pub struct Rig {
    pub place: Place,
    pub server: Server,
    pub client: Client,
    blocks: PathBuf,
    pub services: Option<(Postgres, String, S3)>,
}

impl Rig {
    pub fn embedded(flags: &[&str]) -> Self {
        let place = Place::default();
        let blocks = place.store.path().join("blocks");
        Self::on(place, flags, blocks, None)
    }

    pub fn scaled(flags: &[&str]) -> Self {
        let (postgres, s3) = (Postgres::start(), S3::start());
        let (database, bucket) = (postgres.new_database(), s3.new_bucket() + "/a/prefix");
        let place = Place::remote(&database, &s3, &bucket);
        Self::on(place, flags, s3.directory(&bucket), Some((postgres, database, s3)))
    }

    fn on(
        place: Place,
        flags: &[&str],
        blocks: PathBuf,
        services: Option<(Postgres, String, S3)>,
    ) -> Self {
        let server = place.serve(flags);
        Self { client: server.client(), place, server, blocks, services }
    }

    pub fn another_server(&self) -> Server {
        self.place.serve(&[])
    }

    pub fn admin(&self, words: &[&str]) -> String {
        self.place.command(&[&["admin"], words].concat()).succeeds().trim().to_owned()
    }

    /// The new user's uuid, and how they reach the server.
    pub fn new_user(&self, name: &str) -> (String, Endpoint) {
        let uuid = self.admin(&["user", "add", name]);
        (uuid, self.server.with_token(&self.admin(&["token", "create", name])))
    }

    pub fn block_file(&self, content: &[u8]) -> PathBuf {
        let md5 = Digest::of(content).to_string();
        self.blocks.join(&md5[..2]).join(md5)
    }
}

pub fn status(client: &Client, method: &str, target: &str) -> u16 {
    Reply::to(client.request(method, target)).status
}

pub fn update(client: &Client, uuid: &str, body: Value) -> Reply {
    client.call("PUT", &format!("collections/{uuid}"), &body)
}

pub fn share(client: &Client, head: &str, user: &str, level: &str) -> String {
    let link =
        json!({"link_class": "permission", "name": level, "head_uuid": head, "tail_uuid": user});
    client.create("link", link)
}

pub fn project(client: &Client, name: &str, owner: Option<&str>) -> String {
    client.create("group", json!({"name": name, "group_class": "project", "owner_uuid": owner}))
}

/// A GET, with its parameters in the query.
pub fn ask(client: &Client, target: &str, params: Value) -> Reply {
    let spell = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
    let query: Vec<_> =
        params.as_object().unwrap().iter().map(|(name, value)| (name, spell(value))).collect();
    Reply::to(client.request("GET", target).query(&query))
}

/// The names in a list, in its order, with spaces between.
#[track_caller]
pub fn names(client: &Client, target: &str, params: Value) -> String {
    let list = ask(client, target, params).ok().json();
    let names =
        list["items"].as_array().unwrap().iter().map(|item| item["name"].as_str().unwrap_or("-"));
    Vec::from_iter(names).join(" ")
}

pub struct Events(WebSocketStream<TcpStream>);

impl Events {
    pub fn connect(endpoint: &Endpoint) -> Option<Self> {
        RUNTIME.block_on(async {
            let url = format!("ws://{}/websocket?api_token={}", endpoint.host, endpoint.token);
            let stream = TcpStream::connect(&endpoint.host).await.unwrap();
            tokio_tungstenite::client_async(url, stream).await.ok().map(|(socket, _)| Self(socket))
        })
    }

    pub fn subscribe(endpoint: &Endpoint, last_log_id: Option<u64>) -> Self {
        let mut events = Self::connect(endpoint).unwrap();
        let request = json!({"method": "subscribe", "filters": [], "last_log_id": last_log_id});
        RUNTIME.block_on(events.0.send(Message::text(request.to_string()))).unwrap();
        assert_eq!(events.next(), Some(json!({"status": 200})));
        events
    }

    /// Nothing once the server has hung up.
    pub fn next(&mut self) -> Option<Value> {
        let next = async { tokio::time::timeout(Duration::from_secs(25), self.0.next()).await };
        let message = RUNTIME.block_on(next).expect("no event came")?.ok()?;
        serde_json::from_slice(&message.into_data()).ok()
    }
}

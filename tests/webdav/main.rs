//! WebDAV: its methods, its locks, real clients, and many uploaders at once.

#[path = "../support/mod.rs"]
pub mod support;

mod clients;
mod crowd;
mod locks;
mod methods;

use support::{Client, Endpoint, Reply, Server};

/// A WebDAV client of one collection.
struct Dav {
    client: Client,
    /// With no slash at the end.
    root: String,
}

impl Dav {
    fn new(server: &Server, id: &str) -> Self {
        Self::as_user(server, server, id)
    }

    fn as_user(server: &Server, user: &Endpoint, id: &str) -> Self {
        Self { client: user.client(), root: format!("{}/c={id}", server.webdav_url()) }
    }

    fn url(&self, path: &str) -> String {
        format!("{}/{path}", self.root)
    }

    fn request(
        &self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
    ) -> reqwest::RequestBuilder {
        let request = self.client.request(method, &self.url(path));
        headers.iter().fold(request, |request, (name, value)| request.header(*name, *value))
    }

    fn send(&self, method: &str, path: &str, headers: &[(&str, &str)], body: &str) -> Reply {
        Reply::to(self.request(method, path, headers).body(body.to_owned()))
    }

    fn status(&self, method: &str, path: &str, headers: &[(&str, &str)]) -> u16 {
        self.send(method, path, headers, "").status
    }

    fn put(&self, path: &str, body: &str) -> u16 {
        self.send("PUT", path, &[], body).status
    }

    fn get(&self, path: &str) -> Reply {
        self.send("GET", path, &[], "")
    }

    /// Starts a PUT, and returns once the server has begun to read its body.
    fn begin_put(&self, path: &str, headers: &[(&str, &str)]) -> Upload {
        let (pieces, body) = futures::channel::mpsc::channel(0);
        let request = self.request("PUT", path, headers).body(reqwest::Body::wrap_stream(body));
        let mut upload = Upload { pieces, reply: std::thread::spawn(|| Reply::try_to(request)) };
        // More than the sockets between us can hold.
        let filler = rand::random::<u64>().to_be_bytes().repeat(1 << 17);
        (0..BEGUN >> 20).for_each(|_| upload.send(Ok(filler.clone())));
        upload
    }
}

const BEGUN: usize = 24 << 20;

struct Upload {
    pieces: futures::channel::mpsc::Sender<std::io::Result<Vec<u8>>>,
    reply: std::thread::JoinHandle<reqwest::Result<Reply>>,
}

impl Upload {
    fn send(&mut self, piece: std::io::Result<Vec<u8>>) {
        futures::executor::block_on(futures::SinkExt::feed(&mut self.pieces, piece)).unwrap();
    }

    fn finish(self) -> u16 {
        drop(self.pieces);
        self.reply.join().unwrap().unwrap().status
    }

    fn hang_up(mut self) {
        self.send(Err(std::io::ErrorKind::BrokenPipe.into()));
        self.reply.join().unwrap().unwrap_err();
    }
}

fn header<'a>(reply: &'a Reply, name: &str) -> &'a str {
    reply.headers.get(name).unwrap_or_else(|| panic!("no {name} in {reply:?}")).to_str().unwrap()
}

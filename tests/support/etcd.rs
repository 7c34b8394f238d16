//! A throwaway etcd cluster whose members can fail, leave and join.

use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::client::http_client;
use super::{Process, Reply, eventually, free_port, scratch, tool};

pub struct Member {
    /// To stop, freeze, kill or respawn it.
    pub process: Process,
    /// Where clients reach it.
    pub url: String,
    peer_url: String,
    _dir: TempDir,
}

pub struct Etcd {
    pub members: Vec<Member>,
    http: reqwest::Client,
}

impl Etcd {
    pub fn start(members: usize) -> Self {
        let peers: Vec<_> = (0..members).map(|_| new_url()).collect();
        let members = peers.iter().map(|peer| Member::start(peer, &peers, "new")).collect();
        let http = http_client().timeout(Duration::from_secs(2)).build().unwrap();
        let etcd = Self { members, http };
        (0..etcd.members.len()).for_each(|index| etcd.wait_until_healthy(index));
        etcd
    }

    pub fn urls(&self) -> Vec<String> {
        self.members.iter().map(|member| member.url.clone()).collect()
    }

    /// Until that member runs, and is part of a majority.
    pub fn wait_until_healthy(&self, index: usize) {
        let url = format!("{}/health", self.members[index].url);
        eventually("an etcd member is healthy", || {
            Reply::try_to(self.http.get(&url)).is_ok_and(|reply| reply.status == 200)
        });
    }

    /// etcd accepts this only once all members have been up for five seconds.
    pub fn add_member(&mut self) {
        let peer = new_url();
        self.change("add", json!({ "peerURLs": [peer] }), &peer, true);
        let others = self.members.iter().map(|member| member.peer_url.clone());
        let peers: Vec<_> = others.chain([peer.clone()]).collect();
        self.members.push(Member::start(&peer, &peers, "existing"));
        self.wait_until_healthy(self.members.len() - 1);
    }

    /// Later members move down by one.
    pub fn remove_member(&mut self, index: usize) {
        let leaving = self.members.remove(index);
        let mut listed = None;
        eventually("etcd lists its members", || {
            listed = self.find(&leaving.peer_url).flatten();
            listed.is_some()
        });
        self.change("remove", json!({ "ID": listed.unwrap()["ID"] }), &leaving.peer_url, false);
    }

    fn change(&self, action: &str, body: Value, peer: &str, listed: bool) {
        eventually("etcd changes its membership", || {
            self.ask(action, &body).is_some()
                || self.find(peer).is_some_and(|member| member.is_some() == listed)
        });
    }

    /// `None` if no member answers.
    fn find(&self, peer: &str) -> Option<Option<Value>> {
        let list = self.ask("list", &json!({}))?;
        Some(list["members"].as_array()?.iter().find(|m| m["peerURLs"][0] == peer).cloned())
    }

    fn ask(&self, action: &str, body: &Value) -> Option<Value> {
        self.members.iter().find_map(|member| {
            let request = self.http.post(format!("{}/v3/cluster/member/{action}", member.url));
            let reply = Reply::try_to(request.json(body)).ok()?;
            (reply.status == 200).then(|| reply.json())
        })
    }
}

fn new_url() -> String {
    format!("http://127.0.0.1:{}", free_port())
}

impl Member {
    fn start(peer_url: &str, peers: &[String], state: &str) -> Self {
        let name = |peer: &str| format!("member{}", peer.rsplit(':').next().unwrap());
        let cluster: Vec<_> = peers.iter().map(|peer| format!("{}={peer}", name(peer))).collect();
        let (dir, url) = (scratch(), new_url());
        let mut command = tool("etcd");
        command
            .args(["--name", &name(peer_url), "--logger", "zap", "--log-level", "error"])
            .args(["--listen-client-urls", &url, "--advertise-client-urls", &url])
            .args(["--listen-peer-urls", peer_url, "--initial-advertise-peer-urls", peer_url])
            .args(["--initial-cluster", &cluster.join(","), "--initial-cluster-state", state])
            .arg("--data-dir")
            .arg(dir.path().join("data"));
        let process = Process::spawn(&format!("etcd at {url}"), command);
        Self { process, url, peer_url: peer_url.to_owned(), _dir: dir }
    }
}

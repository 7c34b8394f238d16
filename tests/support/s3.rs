//! A throwaway S3 server.

use std::fs;
use std::net::TcpStream;
use std::path::PathBuf;

use tempfile::TempDir;

use super::{Process, free_port, scratch, tool};

const ACCESS_KEY: &str = "keepfs-test";
const SECRET_KEY: &str = "not-a-real-secret";

pub struct S3 {
    pub process: Process,
    port: u16,
    root: TempDir,
}

impl S3 {
    pub fn start() -> Self {
        let (root, port) = (scratch(), free_port());
        let mut command = tool("s3s-fs");
        command.args(["--host", "127.0.0.1", "--port", &port.to_string()]);
        command.args(["--access-key", ACCESS_KEY, "--secret-key", SECRET_KEY]).arg(root.path());
        let mut process = Process::spawn("the S3 server", command);
        process.wait_until_ready(|| TcpStream::connect(("127.0.0.1", port)).is_ok());
        Self { process, port, root }
    }

    /// Makes an empty bucket, and returns its `s3://` URL.
    pub fn new_bucket(&self) -> String {
        let url = format!("s3://test{}", rand::random::<u32>());
        fs::create_dir(self.directory(&url)).unwrap();
        url
    }

    /// Where the objects beneath an `s3://` URL lie as plain files.
    pub fn directory(&self, url: &str) -> PathBuf {
        self.root.path().join(url.strip_prefix("s3://").unwrap())
    }

    /// A client without these would look for credentials elsewhere, and send its requests to AWS.
    pub fn env(&self) -> [(&'static str, String); 5] {
        [
            ("AWS_ENDPOINT", format!("http://127.0.0.1:{}", self.port)),
            ("AWS_ALLOW_HTTP", "true".to_owned()),
            ("AWS_REGION", "us-east-1".to_owned()),
            ("AWS_ACCESS_KEY_ID", ACCESS_KEY.to_owned()),
            ("AWS_SECRET_ACCESS_KEY", SECRET_KEY.to_owned()),
        ]
    }
}

//! 1,000 uploads and two mounts on three server processes, of which some die.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use crate::Dav;
use crate::support::{
    Flavor, Mount, Postgres, Reply, S3, Server, Store, Tree, assert_same_tree, eventually, files,
    in_parallel, random_bytes, sized,
};

const UPLOADS: usize = 1000;
const UPLOADERS: usize = 16;

#[test]
fn every_acknowledged_file_is_kept_on_sqlite() {
    upload_through_trouble(&Store::default(), || {});
}

#[test]
fn every_acknowledged_file_is_kept_on_postgres_and_s3() {
    let (mut postgres, s3) = (Postgres::start(), S3::start());
    let store = Store::default().on_postgres(&postgres).on_s3(&s3);
    upload_through_trouble(&store, || postgres.restart());
}

/// Some are too large to travel with their commit.
fn content(number: usize) -> Vec<u8> {
    random_bytes(
        number as u64,
        if number.is_multiple_of(sized(50, 5)) { 300 << 10 } else { 4 << 10 },
    )
}

fn upload_through_trouble(store: &Store, restart_database: impl FnOnce() + Send) {
    let mut servers = [(); 3].map(|()| Server::on(store, Flavor::Ours));
    let uuid = servers[0].client().new_collection();
    let davs = servers.each_ref().map(|server| Dav::new(server, &uuid));
    let mounts = [0, 1].map(|index| Mount::collection(&servers[index], &uuid));
    let (started, refused) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let next = || Some(started.fetch_add(1, SeqCst)).filter(|number| *number < UPLOADS);

    let upload = |number: usize| {
        let name = format!("upload-{number}");
        // As a load balancer would, it tries the next server.
        for dav in davs.iter().cycle().skip(number) {
            match Reply::try_to(dav.request("PUT", &name, &[]).body(content(number))) {
                Ok(reply) if reply.status < 500 => return (reply.ok(), (name, content(number))).1,
                _ => refused.fetch_add(1, SeqCst),
            };
            thread::sleep(Duration::from_millis(20));
        }
        unreachable!()
    };
    let write = |index: usize| {
        let numbers = (0..).take_while(|_| started.load(SeqCst) < UPLOADS);
        let all =
            numbers.map(|number| (format!("mount-{index}-{number}"), content(UPLOADS + number)));
        Vec::from_iter(
            all.inspect(|(name, bytes)| files::write(mounts[index].join(name), bytes).unwrap()),
        )
    };
    let acknowledged = thread::scope(|scope| {
        scope.spawn(|| {
            let reach = |count| eventually("uploads go on", || started.load(SeqCst) > count);
            reach(UPLOADS / 5);
            servers[0].restart();
            reach(UPLOADS / 3);
            restart_database();
        });
        in_parallel(mounts.len() + UPLOADERS, |index| match index < mounts.len() {
            true => write(index),
            false => std::iter::from_fn(next).map(upload).collect(),
        })
    });
    assert!(refused.into_inner() > 0, "the trouble came too late");
    let expected = Tree::from_iter(acknowledged.concat());
    assert!(expected.len() > UPLOADS);
    assert_same_tree(&servers[2].client().tree(&uuid), &expected);
}

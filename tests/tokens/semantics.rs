//! One suite for every back end.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use keepfs::tokens::Mode::{Exclusive, Shared};
use keepfs::tokens::{Error, Holder, Key, Options, Tokens, WHOLE};

use crate::support::{Etcd, Flavor, Postgres, Server, Store};
use crate::{connect, key, on_etcd, queue, soon, until_busy_is};

#[tokio::test(flavor = "multi_thread")]
async fn within_one_process() {
    let server = Server::start(Flavor::Stock);
    let tokens = Tokens::new(&connect(&server).await, &Options::default()).unwrap();
    assert!(!tokens.is_shared());
    suite(&tokens, &tokens).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn on_two_servers_that_share_sqlite() {
    on_two_servers(&Store::default()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn on_two_servers_that_share_postgres() {
    let postgres = Postgres::start();
    on_two_servers(&Store::default().on_postgres(&postgres)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn on_an_etcd_cluster() {
    let (server, etcd) = (Server::start(Flavor::Stock), Etcd::start(1));
    let api = connect(&server).await;
    let new = |_| Tokens::new(&api, &on_etcd(&etcd)).unwrap();
    suite(&new(0), &new(1)).await;
    count_in_turn(&Vec::from_iter((0..144).map(new))).await;
}

async fn on_two_servers(store: &Store) {
    let servers = [Server::on(store, Flavor::Ours), Server::on(store, Flavor::Ours)];
    let apis = [connect(&servers[0]).await, connect(&servers[1]).await];
    let new = |number: usize| Tokens::new(&apis[number % 2], &Options::default()).unwrap();
    assert!(new(0).is_shared());
    suite(&new(0), &new(1)).await;
    count_in_turn(&Vec::from_iter((0..144).map(new))).await;
}

/// Each client adds one to a counter by reading and then writing it. Only a token keeps them apart.
async fn count_in_turn(clients: &[Tokens]) {
    let (key, counter) = (key("counter", 0), AtomicUsize::new(0));
    let adders = clients.iter().map(|tokens| async {
        tokens.acquire(&key, WHOLE, Exclusive, true).await.unwrap();
        let seen = counter.load(Ordering::SeqCst);
        tokio::time::sleep(Duration::from_millis(1)).await;
        counter.store(seen + 1, Ordering::SeqCst);
        tokens.release(&key, WHOLE).await;
    });
    soon("all have had their turn", futures::future::join_all(adders)).await;
    assert_eq!(counter.into_inner(), clients.len());
}

async fn suite(one: &Tokens, other: &Tokens) {
    readers_share_and_writers_do_not(one, other).await;
    ranges_split_convert_and_merge(one, other).await;
    waiters_are_served_in_order(one, other).await;
    a_holder_passes_those_who_wait_for_it(one, other).await;
    two_upgrades_do_not_wait_for_ever(one, other).await;
    a_dropped_request_leaves_what_was_held(one, other).await;
    an_owner_releases_while_it_waits(one, other).await;
    bad_requests_are_refused(one).await;
    closing_gives_all_back(one, other).await;
}

async fn readers_share_and_writers_do_not(one: &Tokens, other: &Tokens) {
    let name = "any \"text\"\0\n/é";
    let (first, second) = (key(name, 1), key(name, 2));
    one.acquire(&first, WHOLE, Shared, false).await.unwrap();
    other.acquire(&second, WHOLE, Shared, false).await.unwrap();
    assert_eq!(other.acquire(&second, WHOLE, Exclusive, false).await, Err(Error::Busy));
    one.release(&first, WHOLE).await;
    assert_eq!(one.acquire(&first, WHOLE, Exclusive, false).await, Err(Error::Busy));
    other.acquire(&second, WHOLE, Exclusive, false).await.unwrap();
    assert_eq!(one.acquire(&first, WHOLE, Shared, false).await, Err(Error::Busy));
    one.acquire(&key("any", 1), WHOLE, Exclusive, false).await.unwrap();
    other.acquire(&second, WHOLE, Shared, false).await.unwrap();
    one.acquire(&first, WHOLE, Shared, false).await.unwrap();
}

async fn ranges_split_convert_and_merge(one: &Tokens, other: &Tokens) {
    let (holder, asker) = (key("ranges", 1), key("ranges", 2));
    let at = async |byte| {
        let found = other.blocker(&asker, byte..=byte, Exclusive).await.unwrap();
        found.map(|Holder { range, mode }| (range, mode))
    };
    one.acquire(&holder, 10..=u64::MAX, Exclusive, false).await.unwrap();
    one.release(&holder, 20..=29).await;
    one.acquire(&holder, 5..=14, Shared, false).await.unwrap();
    assert_eq!(at(4).await, None);
    assert_eq!(at(14).await, Some((5..=14, Shared)));
    assert_eq!(at(15).await, Some((15..=19, Exclusive)));
    assert_eq!(at(25).await, None);
    assert_eq!(at(u64::MAX).await, Some((30..=u64::MAX, Exclusive)));
    assert_eq!(one.blocker(&holder, WHOLE, Exclusive).await, Ok(None));

    other.acquire(&asker, 0..=14, Shared, false).await.unwrap();
    other.acquire(&asker, 20..=29, Exclusive, false).await.unwrap();
    assert_eq!(one.acquire(&holder, 15..=20, Shared, false).await, Err(Error::Busy));
    assert_eq!(at(15).await, Some((15..=19, Exclusive)));
    other.release(&asker, WHOLE).await;
    one.acquire(&holder, 20..=29, Exclusive, false).await.unwrap();
    one.release(&holder, 0..=14).await;
    assert_eq!(at(25).await, Some((15..=u64::MAX, Exclusive)));
}

async fn waiters_are_served_in_order(one: &Tokens, other: &Tokens) {
    let client = |number: u64| if number % 3 == 1 { other } else { one };
    one.acquire(&key("order", 0), 0..=0, Shared, false).await.unwrap();
    let mut waiters = Vec::new();
    for number in 1..=8 {
        waiters.push(queue(client(number), &key("order", number), number).await);
    }
    assert_eq!(other.acquire(&key("order", 9), 0..=0, Shared, false).await, Err(Error::Busy));
    waiters[3].abort();
    let mut previous = 0;
    for (number, waiter) in (1..).zip(waiters).filter(|(number, _)| *number != 4) {
        assert!(!waiter.is_finished());
        client(previous).release(&key("order", previous), WHOLE).await;
        soon("the next in line is served", waiter).await.unwrap().unwrap();
        previous = number;
    }
}

async fn a_holder_passes_those_who_wait_for_it(one: &Tokens, other: &Tokens) {
    let holder = key("passing", 1);
    one.acquire(&holder, 0..=0, Shared, false).await.unwrap();
    let waiters =
        [queue(other, &key("passing", 2), 5).await, queue(other, &key("passing", 3), 9).await];
    soon("it converts", one.acquire(&holder, 0..=0, Exclusive, true)).await.unwrap();
    soon("it extends", one.acquire(&holder, 7..=8, Exclusive, true)).await.unwrap();
    assert!(waiters.iter().all(|waiter| !waiter.is_finished()));
    one.release(&holder, WHOLE).await;
    let [first, second] = waiters;
    soon("the first is served", first).await.unwrap().unwrap();
    second.abort();
}

async fn two_upgrades_do_not_wait_for_ever(one: &Tokens, other: &Tokens) {
    let (first, second) = (key("upgrade", 1), key("upgrade", 2));
    one.acquire(&first, 0..=0, Shared, false).await.unwrap();
    other.acquire(&second, 0..=0, Shared, false).await.unwrap();
    let upgrade = async |tokens: &Tokens, key| {
        let result = tokens.acquire(key, 0..=0, Exclusive, true).await;
        tokens.release(key, WHOLE).await;
        result
    };
    let both = futures::future::join(upgrade(one, &first), upgrade(other, &second));
    let results = <[_; 2]>::from(soon("one gives up", both).await);
    assert!(results.contains(&Ok(())) && results.contains(&Err(Error::Deadlock)), "{results:?}");
}

async fn a_dropped_request_leaves_what_was_held(one: &Tokens, other: &Tokens) {
    let (first, second) = (key("dropped", 1), key("dropped", 2));
    one.acquire(&first, 0..=0, Exclusive, false).await.unwrap();
    other.acquire(&second, 1..=1, Shared, false).await.unwrap();
    queue(other, &second, 2).await.abort();
    until_busy_is(false, one, "dropped", 2).await;
    let held = Holder { range: 1..=1, mode: Shared };
    assert_eq!(one.blocker(&first, WHOLE, Exclusive).await, Ok(Some(held)));
}

async fn an_owner_releases_while_it_waits(one: &Tokens, other: &Tokens) {
    let (first, second) = (key("threads", 1), key("threads", 2));
    one.acquire(&first, 0..=0, Exclusive, false).await.unwrap();
    other.acquire(&second, 7..=9, Exclusive, false).await.unwrap();
    let waiter = queue(other, &second, 2).await;
    other.release(&second, 7..=8).await;
    one.acquire(&first, 7..=8, Exclusive, false).await.unwrap();
    one.release(&first, WHOLE).await;
    soon("it is served", waiter).await.unwrap().unwrap();
    for byte in [0, 9] {
        assert_eq!(one.acquire(&first, byte..=byte, Shared, false).await, Err(Error::Busy));
    }
}

async fn bad_requests_are_refused(tokens: &Tokens) {
    for (name, start) in [("", 0), (&*"n".repeat(20_000), 0), ("backwards", 1)] {
        let result = tokens.acquire(&key(name, 1), start..=0, Shared, false).await;
        assert!(matches!(result, Err(Error::Invalid(_))), "{result:?}");
    }
    let longest_path = Key::flock("", &"n".repeat(16 << 10), 1).name;
    tokens.acquire(&key(&longest_path, 1), WHOLE, Shared, false).await.unwrap();
}

async fn closing_gives_all_back(one: &Tokens, other: &Tokens) {
    let (first, second) = (key("closing", 1), key("closing", 2));
    one.acquire(&first, 0..=0, Exclusive, false).await.unwrap();
    let waiter = queue(other, &second, 1).await;
    one.close().await;
    assert!(one.is_lost(&first));
    soon("the waiter is served", waiter).await.unwrap().unwrap();
    assert_eq!(one.acquire(&first, 5..=5, Shared, false).await, Err(Error::Lost));
    one.release(&first, WHOLE).await;
    one.acquire(&first, 5..=5, Shared, false).await.unwrap();
    assert!(!one.is_lost(&first));
}

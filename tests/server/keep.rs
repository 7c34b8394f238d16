//! Storing and fetching blocks.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use keepfs::manifest::{Digest, Locator, MAX_BLOCK_SIZE, Signature};

use crate::commits::inline_write;
use crate::rig::{Rig, status, update};
use crate::support::data::tree;
use crate::support::{Reply, Run, random_bytes};

on_every_store!(
    a_block_needs_its_hash_and_a_signature,
    a_block_that_comes_with_its_crc_is_hashed_here,
    damage_is_found_and_never_served_whole,
);

fn a_block_needs_its_hash_and_a_signature(rig: &Rig) {
    let client = &rig.client;
    let put = |name: String, body: &[u8]| {
        Reply::to(client.request("PUT", &format!("/{name}")).body(body.to_vec()))
    };
    for size in [0, 3, (3 << 20) + 1] {
        let data = random_bytes(1, size);
        let locator = client.put_block(&data);
        assert_eq!(client.get_block(&locator).ok().body, data);
        let head = Reply::to(client.request("HEAD", &format!("/{locator}"))).ok();
        assert_eq!(head.headers["content-length"], size.to_string());
    }
    let good: Locator = client.put_block(b"foo").parse().unwrap();
    let signature = good.signature().unwrap();
    let other: Locator = client.put_block(b"bar").parse().unwrap();
    let prolonged = Signature { expires: signature.expires + 1, ..signature };
    for signature in [None, Some(prolonged), other.signature()] {
        assert_eq!(client.get_block(&good.with_signature(signature).to_string()).status, 400);
    }
    let second_token = rig.server.with_token(&rig.admin(&["token", "create", "user"])).client();
    assert_eq!(second_token.get_block(&good.to_string()).status, 400);
    assert_eq!(status(client, "GET", &format!("/{}", good.id().md5)), 405);

    // Knowing a hash gives no signature for it.
    assert_eq!(put(good.id().md5.to_string(), b"oof").status, 400);
    assert_eq!(put(format!("{}+4", good.id().md5), b"foo").status, 400);
    assert_eq!(client.get_block(&good.to_string()).ok().body, "foo");
    let largest = vec![7; MAX_BLOCK_SIZE];
    assert_eq!(client.get_block(&client.put_block(&largest)).ok().body, largest);

    let one = "TEXTCOLLBYfGiJUETHQ4hAcKSMd5zYpgqf1YRDhkmxHkhPWptrkoyz28wnI9V0aHeAuaKnak";
    let twin = one.replace("4hAc", "4hEc");
    assert_eq!(Digest::of(one.as_bytes()), Digest::of(twin.as_bytes()));
    let locator = client.put_block(one.as_bytes());
    assert_eq!(put(Digest::of(one.as_bytes()).to_string(), twin.as_bytes()).status, 409);
    assert_eq!(
        update(client, &client.new_collection(), inline_write("/a", twin.as_bytes())).status,
        409
    );
    for (second, expected) in [(one, 200), (&twin, 409)] {
        let mut request = inline_write("/a", one.as_bytes());
        request["blocks"].as_array_mut().unwrap().push(BASE64_STANDARD.encode(second).into());
        assert_eq!(update(client, &client.new_collection(), request).status, expected);
    }
    assert_eq!(client.get_block(&locator).ok().body, one);
}

fn a_block_that_comes_with_its_crc_is_hashed_here(rig: &Rig) {
    let (client, data) = (&rig.client, random_bytes(1, (3 << 20) + 1));
    let post = |crc: &str| {
        Reply::to(client.request("POST", "/").header("X-Keepfs-Crc32", crc).body(data.clone()))
    };
    let crc = crc32fast::hash(&data);
    for wrong in [&(crc ^ 1).to_string(), "", "none"] {
        assert_eq!(post(wrong).status, 400, "{wrong:?}");
    }
    assert!(!rig.block_file(&data).exists());
    let locator = post(&crc.to_string()).ok().text();
    assert!(locator.starts_with(&format!("{}+{}+A", Digest::of(&data), data.len())), "{locator}");
    assert!(client.get_block(locator.trim()).ok().body == data);
}

fn damage_is_found_and_never_served_whole(rig: &Rig) {
    let client = &rig.client;
    let large = random_bytes(2, 3 << 20);
    let uuid = client.collection_of(&tree([("small", "foo")]));
    client.put_file(&uuid, "dir/large", &large);
    assert!(rig.admin(&["check"]).ends_with("0 faults"));
    let (small_locator, large_locator) = (client.put_block(b"foo"), client.put_block(&large));

    let mut flipped = large.clone();
    flipped[5] ^= 1;
    for damaged in [&flipped[..], &large[..1 << 20]] {
        fs::write(rig.block_file(&large), damaged).unwrap();
        assert!(Reply::try_to(client.request("GET", &format!("/{large_locator}"))).is_err());
        assert_eq!(status(client, "HEAD", &format!("/{large_locator}")), 502);
    }
    fs::write(rig.block_file(b"foo"), "fob").unwrap();
    assert_eq!(client.get_block(&small_locator).status, 502);
    fs::remove_file(rig.block_file(b"foo")).unwrap();
    assert_eq!(client.get_block(&small_locator).status, 404);

    let check = rig.place.command(&["admin", "check"]).outcome();
    assert_eq!(check.status.code(), Some(1));
    for expected in
        ["+3 is missing", "+3145728 is corrupt", &format!("{uuid}: \"dir/large\" needs")]
    {
        assert!(check.stdout.contains(expected), "{check:?}");
    }
    let log = rig.server.process.log();
    assert!(
        log.contains("corrupt") && !log.contains("+A") && !log.contains(&rig.server.token),
        "{log}"
    );

    client.put_block(b"foo");
    client.put_block(&large);
    rig.admin(&["check"]);
}

//! The filesystem test suites fsx and pjdfstest.

use std::fs;

use crate::on_both_servers;
use crate::support::{Flavor, Run, Site, scratch, seed, sized, tool};

on_both_servers!(fsx_runs_clean, pjdfstest_fails_only_what_a_collection_cannot_hold);

const FSX_SETTINGS: &str = "
    flen = 1048576
    [weights]
    close_open = 1
    invalidate = 1
    truncate = 3
    fsync = 1
    fdatasync = 1
    posix_fallocate = 1
    punch_hole = 1
    sendfile = 1
    posix_fadvise = 1
    copy_file_range = 2";

fn fsx_runs_clean(flavor: Flavor) {
    let (site, work) = (Site::new(flavor), scratch());
    let settings = work.path().join("fsx.toml");
    fs::write(&settings, FSX_SETTINGS).unwrap();
    let mut mount = site.mount();
    let mut fsx = tool("fsx");
    fsx.args(["-N", sized("1000", "100000"), "-S", &seed().to_string(), "-f"]).arg(settings);
    fsx.arg("-P").arg(work.path()).arg(mount.join("file")).succeeds();
    let content = fs::read(mount.join("file")).unwrap();
    mount.unmount();
    assert!(!content.is_empty() && fs::read(site.mount().join("file")).unwrap() == content);
}

const PJDFSTEST_SETTINGS: &str = r#"
    [features]
    posix_fallocate = {}
    rename_ctime = {}
    utime_now = {}
    utimensat = {}
    [settings]
    naptime = 0.01
    [dummy_auth]
    entries = [["nobody", "nogroup"], ["daemon", "daemon"]]"#;

/// Parts of the names of the cases that may fail. docs/arv-mount.md has the same list.
const EXCEPTIONS: [&[&str]; 3] = [SPECIAL_FILES, HARD_LINKS, OWNERS];
const SPECIAL_FILES: &[&str] = &["::block", "::char", "fifo", "::socket", "::mknod::"];
const HARD_LINKS: &[&str] = &[
    "::link::",
    "::rename::preserve_metadata::regular",
    "::rename::to_multiply_linked",
    "::rename::updates_link_parent",
    "::unlink::unchanged_ctime_failed",
    "::unlink::update_ctime_success",
];
const OWNERS: &[&str] = &[
    "uid_gid_eq_euid_egid",
    "::chmod::failed_chmod_unchanged_ctime",
    "::rename::unchanged_ctime_failed",
    "::truncate::unchanged_ctime_failed",
    "::utimensat::nobody",
    "::utimensat::utime_now_nobody",
    "::utimensat::write_perm",
];

fn pjdfstest_fails_only_what_a_collection_cannot_hold(flavor: Flavor) {
    let (site, work) = (Site::new(flavor), scratch());
    let settings = work.path().join("pjdfstest.toml");
    fs::write(&settings, PJDFSTEST_SETTINGS).unwrap();
    let mount = site.mount_with(&["--allow-other"]);
    let report = tool("pjdfstest").arg("-c").arg(settings).arg("-p").arg(mount.path()).outcome();
    println!("{}", report.stdout.lines().last().unwrap_or_default());
    let with_result = |result| {
        let cases = report.stdout.lines().filter_map(move |line| line.strip_suffix(result));
        cases.map(str::trim_end)
    };
    let is_excepted =
        |case: &&str| EXCEPTIONS.concat().iter().any(|part| format!("::{case}").contains(part));
    let failed: Vec<_> = with_result(" FAILED").filter(|case| !is_excepted(case)).collect();
    assert!(failed.is_empty(), "{failed:#?}");
    assert!(with_result(" ok").count() > 170, "{report:#?}");
}

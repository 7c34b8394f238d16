//! Ordinary programs at work in a collection. Each result is checked again on a new mount.

mod suites;
#[path = "../support/mod.rs"]
pub mod support;

use std::fs;

use support::tools::shell;
use support::{Flavor, Run, Site, assert_same_tree, in_parallel, read_tree, scratch, sh, sized};

on_both_servers!(
    git_clones_commits_and_collects,
    tar_unpacks,
    cp_archives,
    rsync_settles,
    rsync_settles_in_place,
    make_builds_once,
    python_makes_a_virtual_environment,
    sqlite_keeps_every_row_with_a_rollback_journal,
    sqlite_keeps_every_row_with_a_write_ahead_log,
);

const GIT_IDENTITY: &str = "export GIT_{AUTHOR,COMMITTER}_{NAME=test,EMAIL=test@example.org}";

fn git_clones_commits_and_collects(flavor: Flavor) {
    let (site, origin) = (Site::new(flavor), scratch());
    let history = "
        git init -q
        mkdir netfilter; cp /usr/include/linux/netfilter/xt_[a-c]* netfilter
        printf '#!/bin/sh\n' > run; chmod +x run; ln -s run link
        git add -A; git commit -qm first";
    sh(&origin, &format!("{GIT_IDENTITY}{history}"));
    let work = "
        cd clone
        git checkout -qb topic
        echo more >> run; git mv netfilter moved; git rm -qf moved/xt_a*
        git commit -qam second
        git checkout -q -; git merge -q topic
        git gc -q --prune=now";
    let check = "cd clone; git fsck --strict 2>&1; git status --porcelain; git log --format=%s";

    let mut mount = site.mount();
    let clone = format!("git clone -q {} clone", origin.path().display());
    sh(&mount, &format!("{GIT_IDENTITY}; {clone}{work}"));
    assert_eq!(sh(&mount, check), "second\nfirst\n");
    mount.unmount();
    let mount = site.mount();
    if flavor == Flavor::Stock {
        sh(&mount, "git -C clone config core.fileMode false");
    }
    assert_eq!(sh(&mount, check), "second\nfirst\n");
}

/// Makes `tree`, with all that copying programs tend to get wrong.
const AWKWARD_TREE: &str = r#"
    mkdir -p tree/{empty,read-only,'a dir'/deeper}; cd tree
    for name in 'with space' 'co:lon' 'back\slash' $'new\nline' 'accént' .hidden; do
        echo "$name" > "$name"; echo nested > "a dir/deeper/$name"
    done
    : > nothing; head -c 3000000 /dev/urandom > random
    echo private > read-only/file; chmod 400 read-only/file; chmod 555 read-only
    echo 'exit 0' > program; chmod 750 program
    ln -s 'with space' link; ln -s ../missing 'a dir/dangling'; ln -s 'a dir' 'dir link'
    # rsync leaves a time alone that is right to the second.
    find . -exec touch -h -d '1 hour ago' {} +
    touch -d '2001-02-03 04:05:06.789' random
    touch -h -d '2020-01-01 12:00' link empty 'a dir'"#;

const ATTRIBUTES: &str = r"find tree -printf '%p %y %m %T@\n' | sort";

/// Runs `copy`, which brings `$SOURCE/tree` to `tree`, and then `again`, which must print nothing.
fn copies_a_tree(flavor: Flavor, copy: &str, again: &str) {
    let (site, source) = (Site::new(flavor), scratch());
    sh(&source, AWKWARD_TREE);
    let check = |mount: &support::Mount, with_attributes| {
        assert_same_tree(&read_tree(mount), &read_tree(&source));
        if with_attributes {
            assert_eq!(sh(mount, ATTRIBUTES), sh(&source, ATTRIBUTES));
            assert_eq!(shell(mount, again).env("SOURCE", source.path()).succeeds(), "");
        }
    };
    let mut mount = site.mount();
    shell(&mount, copy).env("SOURCE", source.path()).succeeds();
    check(&mount, true);
    mount.unmount();
    check(&site.mount(), flavor == Flavor::Ours);
    sh(&source, "chmod -R u+w .");
}

fn tar_unpacks(flavor: Flavor) {
    let pack = "tar -C $SOURCE --format=posix -c tree";
    copies_a_tree(flavor, &format!("{pack} | tar -xp"), &format!("{pack} | tar --compare"));
}

fn cp_archives(flavor: Flavor) {
    copies_a_tree(flavor, "cp -a $SOURCE/tree .", "diff -r --no-dereference $SOURCE/tree tree");
}

fn rsync_settles(flavor: Flavor) {
    let rsync = "rsync -a --itemize-changes $SOURCE/tree .";
    copies_a_tree(flavor, rsync, rsync);
}

fn rsync_settles_in_place(flavor: Flavor) {
    let rsync = "rsync -a --inplace --itemize-changes $SOURCE/tree .";
    let first = format!("mkdir tree; head -c 5000000 /dev/zero > tree/random; {rsync}");
    copies_a_tree(flavor, &first, rsync);
}

fn make_builds_once(flavor: Flavor) {
    let site = Site::new(flavor);
    let mut mount = site.mount();
    fs::write(mount.join("Makefile"), "program: main.o part.o\n\tcc -o $@ $^\n").unwrap();
    fs::write(mount.join("main.c"), "int part(void); int main(void) { return part(); }").unwrap();
    fs::write(mount.join("part.c"), "int part(void) { return 1; }").unwrap();
    let nothing_to_do = "make: 'program' is up to date.\n";
    assert_eq!(sh(&mount, "make -j2 | wc -l; ./program || echo $?"), "3\n1\n");
    assert_eq!(sh(&mount, "make"), nothing_to_do);
    assert_eq!(sh(&mount, "sed -i s/1/0/ part.c; make | wc -l; ./program"), "2\n");
    mount.unmount();
    assert_eq!(sh(site.mount().path(), "./program; make"), nothing_to_do);
}

fn python_makes_a_virtual_environment(flavor: Flavor) {
    let site = Site::new(flavor);
    let mut mount = site.mount();
    let without_pip = sized("--without-pip", "");
    sh(&mount, &format!("/usr/bin/python3 -m venv {without_pip} venv"));
    sh(&mount, "cd venv/lib/python3*/site-packages; echo 'answer = 42' > module.py");
    let import = "venv/bin/python -c 'import module; print(module.answer)'";
    assert_eq!(sh(&mount, import), "42\n");
    mount.unmount();
    assert_eq!(sh(site.mount().path(), import), "42\n");
}

fn sqlite_keeps_every_row(flavor: Flavor, journal_mode: &str) {
    let rows = sized(10, 200);
    let site = Site::new(flavor);
    let mut mount = site.mount();
    let create = format!("PRAGMA journal_mode = {journal_mode}; CREATE TABLE t (writer, n, pad)");
    assert_eq!(sh(&mount, &format!("sqlite3 db '{create}'")), format!("{journal_mode}\n"));
    in_parallel(3, |writer| {
        let insert = format!("INSERT INTO t VALUES ({writer}, &, randomblob(1000));");
        sh(
            &mount,
            &format!("seq {rows} | sed 's/.*/{insert}/' | sqlite3 -bail -cmd '.timeout 200000' db"),
        )
    });
    let check =
        "sqlite3 db 'PRAGMA integrity_check; SELECT count(DISTINCT writer * 1000000 + n) FROM t'";
    let expected = format!("ok\n{}\n", 3 * rows);
    assert_eq!(sh(&mount, check), expected);
    mount.unmount();
    assert_eq!(site.tree().keys().collect::<Vec<_>>(), ["db"]);
    assert_eq!(sh(site.mount().path(), check), expected);
}

fn sqlite_keeps_every_row_with_a_rollback_journal(flavor: Flavor) {
    sqlite_keeps_every_row(flavor, "delete");
}

fn sqlite_keeps_every_row_with_a_write_ahead_log(flavor: Flavor) {
    sqlite_keeps_every_row(flavor, "wal");
}

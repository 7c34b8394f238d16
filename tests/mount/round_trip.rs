//! Real data goes in through one mount and comes out of another.

use crate::on_both_servers;
use crate::support::{Flavor, Site, scratch, sh, sized};

on_both_servers!(a_real_tree_survives_a_remount, a_large_file_survives_a_remount_in_bounded_memory);

fn a_real_tree_survives_a_remount(flavor: Flavor) {
    // These come with the compiler.
    let sources = sized("/usr/include/linux /usr/include/c++ /usr/share/perl", "/usr/include");
    let site = Site::new(flavor);
    let mut mount = site.mount();
    sh(&mount, &format!("cp -r {sources} ."));
    mount.unmount();
    let compare =
        format!("for top in {sources}; do diff -r --no-dereference $top ${{top##*/}}; done");
    let files = sh(site.mount(), &format!("{compare}; find -type f | wc -l"));
    assert!(files.trim().parse::<u32>().unwrap() > 2000, "only {files} files");
}

fn a_large_file_survives_a_remount_in_bounded_memory(flavor: Flavor) {
    let (site, source) = (Site::new(flavor), scratch());
    sh(&source, &format!("head -c {} /dev/urandom > large", sized("1G", "10G")));
    for program in ["cp -r", "cmp"] {
        let mut mount = site.mount();
        sh(&mount, &format!("{program} {}/large large", source.path().display()));
        let peak = mount.process.memory("VmHWM") >> 20;
        assert!(peak <= 640, "{program} took {peak} MiB");
        mount.unmount();
    }
}

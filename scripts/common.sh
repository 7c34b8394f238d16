# shellcheck shell=bash
# What the scripts beside this file share. Source it from a script that has `set -euo pipefail`.

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# tests/support/tools.rs looks in the same place.
tools=${XDG_CACHE_HOME:-$HOME/.cache}/keepfs-test

as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

apt_get() {
    as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=600 "$@"
}

is_installed() {
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null) == installed ]]
}

install_packages() {
    local package missing=()
    for package; do
        is_installed "$package" || missing+=("$package")
    done
    if ((${#missing[@]})); then
        echo "Installing ${missing[*]}" >&2
        apt_get update >&2
        apt_get install -y --no-install-recommends "${missing[@]}" >&2
    fi
}

# All that it takes to build keepfs and mount with it.
install_basics() {
    install_packages build-essential ca-certificates fuse3
}

# Builds the binary with the given Cargo profile, and prints its path.
build() (
    # Cargo looks for .cargo/config.toml from the working directory, not from the manifest.
    cd "$checkout" || exit
    cargo build --locked --bin keepfs --message-format json-render-diagnostics --profile "$1" |
        sed -n 's/.*"executable":"\([^"]*\)".*/\1/p'
)

use_tools() {
    "$checkout/scripts/install-tools"
    export PATH=$tools/bin:$PATH
}

# The guest's kernel and servers, and qemu, unpacked from Debian's packages into the cache. They are
# not installed: that would start servers on this host, and add a kernel to its boot menu.
# shellcheck shell=bash

guest_packages=(qemu-system-x86 busybox-static nfs-kernel-server samba cifs-utils rclone fuse3)

# The packages that this host lacks, of those named and all that they need.
missing_packages() {
    apt-get install --simulate --no-install-recommends "$@" | awk '$1 == "Inst" { print $2 }'
}

# unpack_guest FOLDER   The guest sees FOLDER/usr laid over this host's /usr.
unpack_guest() (
    local tree=$1 kernel missing package name
    mkdir -p "$tree"
    exec 9>"$tree.lock"
    flock 9
    kernel=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ { print $2 }') || true
    [[ $kernel ]] || die "apt knows no linux-image-amd64: this needs Debian, after apt-get update"
    missing=$(missing_packages "${guest_packages[@]}")
    # These two are read from the folder itself, even if this host has them.
    missing=$(sort -u <<<"$missing"$'\n'"$kernel"$'\n'busybox-static)
    [[ $(cat "$tree/packages" 2>/dev/null) != "$missing" ]] || return 0

    heading "Unpacking a kernel, qemu and the servers into $tree"
    rm -rf -- "$tree"
    mkdir -p "$tree"/{debs,usr/{bin,sbin,lib}}
    for name in bin sbin lib; do
        ln -s "usr/$name" "$tree/$name"
    done
    cd "$tree/debs" || return
    quietly xargs apt-get download <<<"$missing" || die "could not download: try apt-get update"
    for package in *.deb; do
        dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink -C "$tree"
    done
    "$tree/bin/busybox" depmod -b "$tree" "${kernel#linux-image-}"
    rm -r -- "$tree/debs"
    echo "$missing" >"$tree/packages"
)

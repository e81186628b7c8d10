# In the guest: serves a disk on loopback, and tests the kind of mount that is named.
# NFS and SMB are mounted twice, with default caching and nothing shared, which makes two clients.
# shellcheck shell=bash
set -euo pipefail

# The pipe keeps progress bars out of the log.
chunkpoint() {
    command chunkpoint "$@" 2>&1 | cat
}

serve_nfs() {
    mkdir -p /run/rpcbind /var/lib/nfs/{sm,sm.bak,v4recovery}
    touch /var/lib/nfs/{etab,rmtab}
    echo '/disk 127.0.0.0/8(rw,sync,fsid=0,no_root_squash,no_subtree_check)' >/etc/exports
    mount -t nfsd nfsd /proc/fs/nfsd
    rpcbind
    rpc.statd --no-notify
    exportfs -r
    rpc.mountd
    rpc.nfsd --grace-time 10 --lease-time 90 8
}

serve_smb() {
    mkdir -p /etc/samba /run/samba /var/{lib/samba/private,log/samba,cache/samba}
    cat >/etc/samba/smb.conf <<END
[global]
interfaces = 127.0.0.1
bind interfaces only = yes
load printers = no
[disk]
path = /disk
read only = no
END
    printf 'scratch\nscratch\n' | smbpasswd -s -a root >/dev/null
    smbd --version
    smbd
    until busybox nc 127.0.0.1 445 </dev/null 2>/dev/null; do sleep 1; done
}

# mount_as KIND FOLDER NUMBER   An NFS 4 server knows a client by its host's name, and the kernel
# makes one client for each address. Were they one, the server would not recall what it delegates.
mount_as() {
    mkdir -p "$2"
    case $1 in
    nfs3) mount -t nfs -o vers=3,nosharecache 127.0.0.1:/disk "$2" ;;
    nfs4.2)
        busybox hostname "client-$3"
        mount -t nfs -o vers=4.2,nosharecache "127.0.0.$3:/" "$2"
        [[ $(find /proc/fs/nfsd/clients -name info | wc -l) == "$3" ]]
        ;;
    smb) mount -t cifs -o user=root,password=scratch,nosharesock //127.0.0.1/disk "$2" ;;
    esac
}

test_two_clients() {
    local first=/mnt/first second=/mnt/second
    "serve_${1%%[0-9]*}"
    mount_as "$1" $first 1
    mount_as "$1" $second 2
    grep " $first " /proc/mounts
    TMPDIR=$first CHUNKPOINT_TEST_SECOND_MOUNT=$second chunkpoint_mount_tests --jobs 1 --verbose \
        --color=never --filter '@(conformance_disk/*|posix_clients/racing_*)' 2>&1 | tee /tmp/log
    grep -E 'Tested: 0 |setup or teardown' /tmp/log && return 1 # Criterion itself lets these pass

    chunkpoint import /model $first/store run@1
    chunkpoint export $second/store run@1 $second/exported
    chunkpoint export $second/store run@1 $second/exported --overwrite
    diff -r /model $first/exported
}

# As a bucket mount does, it takes a file only from start to end, and has no links.
test_rclone() {
    local bucket=/mnt/rclone
    mkdir -p /disk/bucket $bucket /var/tmp
    chunkpoint import /model /disk/bucket/store run@1
    rclone --config /dev/null mount /disk/bucket $bucket &
    until grep " $bucket " /proc/mounts; do kill -0 $! && sleep 1 || return; done
    chunkpoint verify $bucket/store
    chunkpoint import /model $bucket/store run@2 >/tmp/log && return 1
    grep 's3:// address' /tmp/log
    chunkpoint export $bucket/store run@1 $bucket/exported
    chunkpoint export $bucket/store run@1 $bucket/exported --overwrite
    diff -r /model /disk/bucket/exported
    [[ $(ls -A /disk/bucket) == $'exported\nstore' && -z $(ls -A /var/tmp) ]]
}

uname -sr
mkdir -p /disk /model/folder
head -c 3M /dev/urandom >/model/folder/data
mkfs.ext4 -q /dev/vda
mount /dev/vda /disk
if [[ $1 == rclone ]]; then
    test_rclone
else
    test_two_clients "$1"
fi
echo "Passed in $SECONDS s"

#!/busybox/busybox sh
# The guest's first process: it puts a system together from the shared folders. When it ends, for
# whatever reason, the kernel panics and qemu exits.
# shellcheck shell=sh
set -e
/busybox/busybox --install -s /busybox
export PATH=/busybox

mkdir -p /proc /sys /dev /tmp /run /host /packages
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mkdir /dev/shm
ln -s /proc/self/fd /dev/fd
echo /busybox/modprobe >/proc/sys/kernel/modprobe
modprobe -a virtio_pci 9pnet_virtio 9p overlay
for share in host packages; do
    mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 "$share" "/$share"
done
mount -t overlay -o ro,lowerdir=/packages:/host overlay /usr

hostname guest
ip link set lo up
echo '127.0.0.1 localhost guest' >/etc/hosts
printf '%s\n' root:x:0:0::/:/bin/sh _rpc:x:1:1::/:/bin/false nobody:x:65534:65534::/:/bin/false \
    >/etc/passwd
printf '%s\n' root:x:0: nogroup:x:65534: >/etc/group
modprobe -a virtio_blk crc32c_generic ext4 nfsd nfsv3 nfsv4 cifs fuse

PATH=/build:/usr/sbin:/usr/bin:/busybox /usr/bin/bash /guest.sh "$@" || true
reboot -f

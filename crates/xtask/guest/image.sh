#!/usr/bin/env bash
# Makes the guest's vmlinuz and initrd, in the current directory, from Debian's packages.
# The first argument is the text of /init. The others are kernel meta-packages, best first.
set -euo pipefail
init=$1
shift
modules=(virtio_pci 9pnet_virtio 9p overlay veth crc32_generic rdma_ucm rdma_rxe sch_netem)

kernel=
for meta in "$@"; do
  kernel=$(apt-cache depends "$meta" 2>/dev/null | awk '/Depends: linux-image/ && !seen++ {print $2}') || true
  [ -z "$kernel" ] || break
done
[ -n "$kernel" ] || { echo "apt knows none of $*: run apt-get update" >&2; exit 1; }

mkdir work && cd work
# Installing busybox-static would displace the host's busybox, so it too is only unpacked.
apt-get download -qq -o APT::Sandbox::User="$(id -un)" "$kernel" busybox-static
# Debian 12 ships /bin and /lib, and Debian 13 ships them under /usr.
mkdir -p tree/usr/{bin,lib} && ln -s usr/bin usr/lib tree/
for package in ./*.deb; do
  dpkg --fsys-tarfile "$package" | tar -x -C tree --keep-directory-symlink --no-same-owner
done
version=$(ls tree/lib/modules)
depmod -b "$PWD/tree" "$version"

mkdir -p initrd/{bin,modules,host,rw,new,shm}
cp tree/bin/busybox initrd/bin/
printf '%s' "$init" >initrd/init
chmod +x initrd/init
modprobe -C /dev/null -d "$PWD/tree" -S "$version" --show-depends -a "${modules[@]}" |
  awk '$1 == "insmod" && !seen[$2]++ {print $2}' | while read -r module; do
    name=$(basename "${module%.xz}")
    xzcat -f "$module" >"initrd/modules/$name"
    echo "$name" >>initrd/modules/order
  done

(cd initrd && find . | cpio -o -H newc -R 0:0 --quiet) >../initrd
cp tree/boot/vmlinuz-* ../vmlinuz
cd .. && rm -rf work

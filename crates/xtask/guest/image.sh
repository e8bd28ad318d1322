#!/usr/bin/env bash
# Makes the guest's vmlinuz and initrd, in the current directory, from Debian's packages.
# usage: image.sh INIT DRIVER SUITES META...
#   INIT    the text of /init
#   DRIVER  rxe or siw
#   SUITES  the Debian suites to take the newest kernel from, or nothing for this machine's own
#   META    kernel meta-packages, best first
# Like apt-get, it exits with 100 if it cannot get a package.
set -euo pipefail
init=$1 driver=$2 suites=$3
shift 3
modules=(virtio_pci 9pnet_virtio 9p overlay veth vrf rdma_ucm sch_netem)

mkdir work && cd work
# Debian 12 ships /bin and /lib, and Debian 13 ships them under /usr.
mkdir -p tree/usr/{bin,lib} && ln -s usr/bin usr/lib tree/
apt=(-qq -o APT::Sandbox::User="$(id -un)")

# Unpacks packages into tree/, and installs nothing.
unpack() {
  apt-get "${apt[@]}" download "$@"
  for package in ./*.deb; do
    dpkg --fsys-tarfile "$package" | tar -x -C tree --keep-directory-symlink --no-same-owner
    rm "$package"
  done
}

# The packages that $1 depends on, and whose names match $2.
dependencies() {
  apt-cache "${apt[@]}" depends "$1" 2>/dev/null | awk -v name="$2" '$1 == "Depends:" && $2 ~ name {print $2}'
}

# From here on apt has lists of its own, so this machine's are left as they are.
use_suites() {
  mkdir -p lists/partial
  printf 'deb http://deb.debian.org/debian %s main\n' "$@" >sources.list
  # Backports rank lower by default. With equal ranks the highest version wins.
  printf 'Package: *\nPin: release o=Debian*\nPin-Priority: 500\n' >preferences
  apt+=(-o Dir::Etc::SourceList="$PWD/sources.list" -o Dir::Etc::SourceParts=-
    -o Dir::Etc::Preferences="$PWD/preferences" -o Dir::State::Lists="$PWD/lists" -o Dir::Cache="$PWD")
  apt-get "${apt[@]}" update
}

# Debian leaves Soft-iWARP out of its kernels, so this builds the one module against their headers.
build_siw() {
  local headers=linux-headers-$version source=linux-source-${version%.*}
  unpack "$headers" $(dependencies "$headers" '^linux-(headers|kbuild)') "$source"
  mkdir siw
  tar -xf "tree/usr/src/$source.tar.xz" -C siw --strip-components=5 "$source/drivers/infiniband/sw/siw"
  sed -i "s| /usr/src/| $PWD/tree/usr/src/|" "tree/usr/src/$headers/Makefile"
  make -s -j"$(nproc)" -C "tree/usr/src/$headers" M="$PWD/siw" CONFIG_RDMA_SIW=m CONFIG_DEBUG_INFO_BTF_MODULES= modules
  cp siw/siw.ko "tree/lib/modules/$version/"
}

unpack busybox-static
[ -z "$suites" ] || use_suites $suites
kernel=
for meta in "$@"; do
  kernel=$(dependencies "$meta" '^linux-image') || true
  [ -z "$kernel" ] || break
done
[ -n "$kernel" ] || { echo "apt knows none of $*: run apt-get update" >&2; exit 100; }
# Newer kernels are split into several packages.
unpack "$kernel" $(dependencies "$kernel" '^linux-(base|binary|modules)-')
version=$(ls tree/lib/modules)
echo "Linux $version"

if [ "$driver" = siw ]; then
  build_siw
  modules+=(crc32c_generic siw)
else
  # Older kernels have the driver's checksum in a module that it does not name.
  [ -z "$(find tree -name 'crc32_generic.ko*')" ] || modules+=(crc32_generic)
  modules+=(rdma_rxe)
fi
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
cp "$(find tree -type f -name 'vmlinuz*')" ../vmlinuz
cd .. && rm -rf work

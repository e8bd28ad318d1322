#!/bin/busybox sh
# The guest's first process. Its root becomes the host's, with writes kept in guest memory.
/bin/busybox --install -s /bin
for module in $(cat /modules/order); do insmod "/modules/$module"; done
ninep="trans=virtio,version=9p2000.L,msize=1048576"
mount -t 9p -o "$ninep,ro,cache=loose" host /host
mount -t tmpfs tmpfs /rw && mkdir /rw/upper /rw/work
mount -t overlay -o lowerdir=/host,upperdir=/rw/upper,workdir=/rw/work overlay /new
mkdir -p /new/dev/shm /new/.job
# The guest's own /dev would hide a checkout in the host's /dev/shm.
mount -o bind /new/dev/shm /shm
mount -t proc proc /new/proc
mount -t sysfs sysfs /new/sys
mount -t devtmpfs dev /new/dev
mkdir /new/dev/shm && mount -o move /shm /new/dev/shm
ln -s /proc/self/fd /new/dev/fd
ln -s fd/0 /new/dev/stdin && ln -s fd/1 /new/dev/stdout && ln -s fd/2 /new/dev/stderr
mount -t 9p -o "$ninep" job /new/.job
exec switch_root /new /bin/bash /.job/boot

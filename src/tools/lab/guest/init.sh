#!/busybox sh
# A guest's first process. The kernel's command line sets ADDRESS and MTU; /command is the rank.
# If this script fails the kernel panics, QEMU ends, and `lab` shows the console.
set -e
/busybox mkdir -p /bin /proc /dev /host /changes /root
/busybox mount -t proc proc /proc
/busybox --install -s /bin
export PATH=/bin
mount -t devtmpfs dev /dev
for module in /*.ko; do insmod "$module"; done

# The host's files, read-only, under a layer that takes the guest's changes and goes with it.
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=262144 host /host
mount -t tmpfs changes /changes
mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work root /root
mount -t proc proc /root/proc
mount -t sysfs sys /root/sys
mount -t devtmpfs dev /root/dev
mkdir /dev/shm
mount -t tmpfs shm /root/dev/shm
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr

ip link set lo up
ip link set eth0 mtu "$MTU" up
ip address add "$ADDRESS" dev eth0
PATH=/usr/sbin:/usr/bin:/sbin:/bin /bin/chroot /root /bin/sh -c 'rdma link add rxe0 type rxe netdev eth0'

# Three serial ports carry the rank's output, its errors and its exit status. A port can be opened
# only once, so the rank writes to pipes.
until [ -e /dev/vport*p3 ]; do sleep 0.1; done
mkfifo /output /errors
cat /output >"$(echo /dev/vport*p1)" &
cat /errors >"$(echo /dev/vport*p2)" &
cp /command /root/dev/shm/command
ulimit -l unlimited
set +e
# A chroot would forbid user namespaces, so the rank gets the overlay as its real root.
unshare -m sh -c 'cd /root && mount --move . / && exec setsid chroot . /bin/sh /dev/shm/command' \
    >/output 2>/errors </dev/null
echo $? >"$(echo /dev/vport*p3)"
# Something that the rank left running may hold the pipes open.
(sleep 2 && poweroff -f &)
wait
poweroff -f

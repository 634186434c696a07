# Runs on the host, as a hook of mmdebstrap with the new root in $1. Unpacks the kernel that
# KERNEL_PACKAGE stands for into KERNEL_DIR. Installing it would pull in an initramfs generator.
export APT_CONFIG="$MMDEBSTRAP_APT_CONFIG"

package=$(LC_ALL=C apt-cache depends "$KERNEL_PACKAGE" | sed -n 's/^ *Depends: \(linux-image-.*\)/\1/p')
if [ -z "$package" ]; then
	echo "the mirror has no $KERNEL_PACKAGE, which is in Debian's security archive" >&2
	exit 1
fi

cd "$1/tmp"
apt-get --quiet download "$package"
dpkg-deb --extract linux-image-*.deb kernel
rm linux-image-*.deb
if [ ! -e kernel/lib ]; then
	mv kernel/usr/lib kernel/lib
fi
chroot "$1" depmod --basedir /tmp/kernel "$(ls kernel/lib/modules)"
mv kernel "$KERNEL_DIR"

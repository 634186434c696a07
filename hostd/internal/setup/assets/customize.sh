# Runs inside the new base image, after its packages are installed.
export PATH=/usr/sbin:/usr/bin:/sbin:/bin

# Every command runs in a login shell, so the profiles print nothing and start no program. Debian's
# own would also replace a PATH that the template or the caller has set.
cat >/etc/profile <<'EOF'
export PATH="${PATH:-/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin}"

if [ -n "${PS1-}" ] && [ -n "${BASH-}" ] && [ -r /etc/bash.bashrc ]; then
  . /etc/bash.bashrc
fi

for profile in /etc/profile.d/*.sh; do
  if [ -r "$profile" ]; then
    . "$profile"
  fi
done
unset profile
EOF
cp /etc/skel/.profile /root/.profile
rm /etc/skel/.bash_logout

useradd --create-home --uid 1000 --user-group --groups sudo --shell /bin/bash user
cat >/etc/sudoers.d/user <<'EOF'
Defaults !fqdn
user ALL=(ALL:ALL) NOPASSWD: ALL
EOF
chmod 0440 /etc/sudoers.d/user

mkdir /code
chmod -R a+rwX /code /usr/local

# mmdebstrap copied the host's.
rm -f /etc/hostname /etc/resolv.conf
echo sandbox >/etc/hostname
echo "nameserver $NAMESERVER" >/etc/resolv.conf
printf '127.0.0.1\tlocalhost sandbox\n::1\tlocalhost ip6-localhost ip6-loopback\n' >/etc/hosts

# Packages that users add install as they do anywhere; some fail without the manual's directories.
rm /etc/dpkg/dpkg.cfg.d/99mmdebstrap
for section in 1 2 3 4 5 6 7 8; do
	mkdir -p "/usr/share/man/man$section"
done

# Without bytecode, each sandbox would compile the standard library again.
python3 -I -m compileall -q /usr/lib/python3 /usr/lib/python3.*

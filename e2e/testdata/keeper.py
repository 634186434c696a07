"""Keeps state in memory and in files for the tests, which hold a model of it.

GET /change/N   changes a piece of each, without a sync, and answers like /digest
GET /digest     answers with the digests of the memory and of the files
GET /reread     the same, after the page cache was dropped, so the files come from the disk
GET /free/MIB   fills that much memory and frees it
GET /highest    answers with the highest physical address of the memory
GET /hold/MIB   takes that much more memory, and marks every eighth page of it
GET /fragment   frees the pages between the marked ones
GET /fragments  answers with how many of the marked pages are right, and how many there are
"""

import hashlib
import mmap
import os
import socket
import struct
import sys

PIECE, PIECES, FILES = 1 << 16, 32, 16
memory = mmap.mmap(-1, PIECE * PIECES, flags=mmap.MAP_PRIVATE)
# Any seven neighbouring pages include an aligned 16 KiB, the least that a guest reports as free.
STRIDE = 8 * 4096
held = os.memfd_create("held")


def digest():
    files = hashlib.md5()
    for name in sorted(os.listdir("/kept")):
        with open("/kept/" + name, "rb") as f:
            files.update(name.encode() + f.read())
    return hashlib.md5(memory).hexdigest() + " " + files.hexdigest()


def change(n):
    # Every seventh piece is zeros, which must not be taken for a piece that was never written.
    piece = hashlib.md5(b"%d" % n).digest() * (PIECE // 16) if n % 7 else bytes(PIECE)
    at = n * 11 % PIECES * PIECE
    memory[at : at + PIECE] = piece
    with open(f"/kept/{n % FILES:02}", "wb") as f:
        f.write(piece)
    doomed = f"/kept/{(n + 5) % FILES:02}"
    if n % 3 == 0 and os.path.exists(doomed):
        os.remove(doomed)
    return digest()


def reread():
    os.sync()
    with open("/proc/sys/vm/drop_caches", "w") as f:
        f.write("1")
    return digest()


def free(mib):
    mmap.mmap(-1, mib << 20, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()
    return digest()


def frames(mapping):
    import ctypes

    start = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
    with open("/proc/self/pagemap", "rb", buffering=0) as f:
        f.seek(start // 4096 * 8)
        entries = struct.iter_unpack("Q", f.read(len(mapping) // 4096 * 8))
    return [entry & (1 << 55) - 1 for (entry,) in entries]


def highest():
    return str(max(frames(memory)) * 4096)


def hold(mib):
    # fallocate takes pages without touching them, which would be slow under two levels of emulation.
    start = os.fstat(held).st_size
    os.posix_fallocate(held, start, mib << 20)
    for at in range(start, start + (mib << 20), STRIDE):
        os.pwrite(held, b"%16d" % at, at)
    return digest()


def fragment():
    # All at once, because later allocations would fill the holes again.
    with mmap.mmap(held, 0) as whole:
        for at in range(0, len(whole), STRIDE):
            whole.madvise(mmap.MADV_REMOVE, at + 4096, STRIDE - 4096)
    return digest()


def fragments():
    marked = range(0, os.fstat(held).st_size, STRIDE)
    right = sum(os.pread(held, 16, at) == b"%16d" % at for at in marked)
    return f"{right} {len(marked)}"


os.makedirs("/kept", exist_ok=True)
server = socket.create_server(("", int(sys.argv[1])))
while True:
    with server.accept()[0] as conn:
        try:
            _, name, *args = conn.recv(65536).split()[1].decode().split("/")
            body = globals()[name](*map(int, args)).encode()
            conn.sendall(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
        except (ConnectionError, IndexError):
            pass

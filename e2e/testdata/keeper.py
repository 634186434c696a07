"""Keeps state in memory and in files for the tests, which hold a model of it.

GET /change/N   changes a piece of each, without a sync, and answers like /digest
GET /digest     answers with the digests of the memory and of the files
GET /reread     the same, after the page cache was dropped, so the files come from the disk
GET /free/MIB   fills that much memory and frees it
GET /highest    answers with the highest physical address of the memory
GET /fragment/MIB  fills that much memory, and frees every other 16 KiB of it
GET /fragments  answers with how many of the pages that were not freed are right, and how many there are
"""

import hashlib
import mmap
import os
import socket
import struct
import sys

PIECE, PIECES, FILES = 1 << 16, 32, 16
memory = mmap.mmap(-1, PIECE * PIECES, flags=mmap.MAP_PRIVATE)
kept_pages: list[tuple[memoryview, int]] = []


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


def fragment(mib):
    fragmented = mmap.mmap(-1, mib << 20, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
    words = memoryview(fragmented).cast("Q")
    for page, frame in enumerate(frames(fragmented)):
        if frame & 4:
            words[page * 512] = page + 1
            kept_pages.append((words, page))
        else:
            fragmented.madvise(mmap.MADV_DONTNEED, page * 4096, 4096)
    return digest()


def fragments():
    right = sum(words[page * 512] == page + 1 for words, page in kept_pages)
    return f"{right} {len(kept_pages)}"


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

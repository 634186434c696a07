"""Serves WebSockets on loopback, plain and with TLS. It sends the Host header, then echoes frames.

Arguments: the plain port, the TLS port, and a file with a certificate and its key.
"""

import base64
import hashlib
import os
import socket
import ssl
import sys
import threading

GUID = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


def talk(conn: socket.socket) -> None:
    stream = conn.makefile("rb")
    headers = {}
    while line := stream.readline().strip():
        name, _, value = line.partition(b": ")
        headers[name.lower()] = value
    accept = base64.b64encode(hashlib.sha1(headers[b"sec-websocket-key"] + GUID).digest())
    conn.sendall(b"HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n")
    conn.sendall(b"Sec-WebSocket-Accept: " + accept + b"\r\n\r\n")
    message = headers[b"host"]
    while True:
        conn.sendall(bytes([0x81, len(message)]) + message)
        head = stream.read(6)
        if len(head) < 6 or head[0] == 0x88:
            return
        message = bytes(b ^ head[2 + i % 4] for i, b in enumerate(stream.read(head[1] & 0x7F)))


def serve(server: socket.socket) -> None:
    while True:
        with server.accept()[0] as conn:
            talk(conn)


plain, secure = (socket.create_server(("127.0.0.1", int(port))) for port in sys.argv[1:3])
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain(sys.argv[3])
if os.fork() == 0:  # the command ends once the ports are open
    os.closerange(0, 3)
    threading.Thread(target=serve, args=(plain,)).start()
    serve(context.wrap_socket(secure, server_side=True))

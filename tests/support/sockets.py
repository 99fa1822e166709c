"""A loopback TCP server whose behaviour a test writes, and the usual ways to misbehave."""

import contextlib
import select
import socket
import struct
import threading
import time


def _bound(port):
    sock = socket.socket()
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    sock.bind(("127.0.0.1", port))
    return sock


class TcpServer:
    """Runs `handle(socket)` for each connection. While stopped, it still holds its port."""

    def __init__(self, handle):
        self.handle = handle
        self.connections = 0
        self._reservation = _bound(0)
        self.port = self._reservation.getsockname()[1]
        self._open = set()
        self._listener = None
        self.start()

    def start(self):
        if self._listener is None:
            self._listener = _bound(self.port)
            self._listener.listen(64)
            self._acceptor = threading.Thread(target=self._accept, daemon=True)
            self._acceptor.start()

    def stop(self):
        """Refuse connections, and cut those that are open."""
        if self._listener is not None:
            listener, self._listener = self._listener, None
            self._acceptor.join()
            listener.close()
        self.cut()

    def cut(self):
        for sock in list(self._open):
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.stop()
        self._reservation.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _accept(self):
        while listener := self._listener:
            if select.select([listener], [], [], 0.02)[0]:
                sock = listener.accept()[0]
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._open.add(sock)
                self.connections += 1
                threading.Thread(target=self._serve, args=(sock,), daemon=True).start()

    def _serve(self, sock):
        with sock, contextlib.suppress(OSError):
            self.handle(sock)
        self._open.discard(sock)


def relay(sock, port):
    """Join a connection to another loopback port."""
    with socket.create_connection(("127.0.0.1", port)) as upstream:
        upstream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        other = {sock: upstream, upstream: sock}
        while True:
            for ready in select.select(list(other), [], [])[0]:
                if not (data := ready.recv(1 << 16)):
                    return
                other[ready].sendall(data)


def never_answer(sock):
    while sock.recv(1 << 16):
        pass


def drip(sock, head=b"HTTP/1.1 200 OK\r\nX-Slow: "):
    sock.recv(1 << 16)
    sock.sendall(head)
    while True:
        sock.sendall(b"z")
        time.sleep(0.02)


def reset(sock):
    """Read a little, then send a TCP reset."""
    sock.recv(100)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def answer_http2(status, requests):
    """Answers as a proxy does, with an HTTP status and no gRPC status.

    `status(size)` chooses it for a request of that size, or gives `None` for a gRPC success.
    """

    def frame(kind, flags, stream, payload=b""):
        return len(payload).to_bytes(3, "big") + struct.pack(">BBI", kind, flags, stream) + payload

    def headers(*pairs):
        return b"".join(b"\0%c%b%c%b" % (len(k), k, len(v), v) for k, v in pairs)

    def handle(sock):
        data, header_block, settings, end_stream, end_headers = 0, 1, 4, 1, 4
        incoming, body = sock.makefile("rb"), b""
        incoming.read(24)
        sock.sendall(frame(settings, 0, 0))
        while len(head := incoming.read(9)) == 9:
            kind, flags, stream = struct.unpack(">BBI", head[3:])
            payload = incoming.read(int.from_bytes(head[:3], "big"))
            if kind == settings and not flags:
                sock.sendall(frame(settings, 1, 0))
            body += payload if kind == data else b""
            if kind != data or not flags & end_stream:
                continue
            if code := status(len(body)):
                last = headers((b":status", b"%d" % code))
            else:
                requests.append(body[5:])
                first = headers((b":status", b"200"), (b"content-type", b"application/grpc"))
                sock.sendall(frame(header_block, end_headers, stream, first))
                sock.sendall(frame(data, 0, stream, bytes(5)))
                last = headers((b"grpc-status", b"0"))
            sock.sendall(frame(header_block, end_headers | end_stream, stream, last))
            body = b""

    return handle
